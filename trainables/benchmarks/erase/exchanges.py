"""Cuts a conversation into the exchanges that a model is trained on."""

from trainables.data.chats import Conversation
from trainables.data.pictures import IMAGE
from trainables.example import Example


def examples(conversation: Conversation) -> list[Example]:
    """Return an example for each answer, with the turns before it and the pictures that those show."""
    found: list[Example] = []
    turns = conversation.turns
    for index, (role, answer) in enumerate(turns):
        if role != "assistant":
            continue
        is_asked = index > 0 and turns[index - 1][0] == "user"  # an assistant may open with a greeting
        history, prompt = (turns[: index - 1], turns[index - 1][1]) if is_asked else (turns[:index], "")
        pictures = conversation.pictures[: sum(text.count(IMAGE) for _, text in turns[:index])]
        found.append(
            Example(f"{conversation.label}/{len(found) + 1}", pictures, prompt, answer, history=history)
        )
    return found
