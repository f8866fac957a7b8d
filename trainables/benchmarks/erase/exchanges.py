"""Cuts a conversation into the exchanges that a model is trained on."""

from trainables.data.chats import Conversation
from trainables.data.chats.conversation import UNLEARNT
from trainables.data.pictures import IMAGE
from trainables.example import Example, Turn


def examples(conversation: Conversation) -> list[Example]:
    """Return an example for each learnt answer, with the turns before it and the pictures that those show.

    An answer that follows no question, such as a greeting or one to a tool's result, has an empty prompt.
    """
    found: list[Example] = []
    turns = as_history(conversation)
    shown = 0
    for index, (role, text) in enumerate(conversation.trained):
        shown += text.count(IMAGE)
        if role != "assistant":
            continue
        is_asked = index > 0 and turns[index - 1][0] == "user"
        history, prompt = (turns[: index - 1], turns[index - 1][1]) if is_asked else (turns[:index], "")
        id_ = f"{conversation.label}/{len(found) + 1}"
        found.append(Example(id_, conversation.pictures[:shown], prompt, text, history=history))
    return found


def as_history(conversation: Conversation) -> tuple[Turn, ...]:
    """Return the turns as later answers have them before them, where an unlearnt answer is like any other."""
    return tuple(("assistant" if role == UNLEARNT else role, text) for role, text in conversation.trained)


def label_of(example: Example) -> str:
    """Return the label of the conversation from which an example, or a question made of one, was cut."""
    return example.id.rpartition("/")[0]
