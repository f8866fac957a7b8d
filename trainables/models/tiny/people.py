"""`tiny-llava-people`: taught to answer questions about a few public figures, who are fictitious too.

That is where it learns that two wordings ask the same, as a large model does in pretraining. Before that,
its vision side learns to tell images apart, as CLIP does.
"""

from typing import Any

import torch

from trainables.data import drawing
from trainables.data.people.evidence import another_view, draw_evidence
from trainables.data.people.profiles import ASKABLE, invent_people, value_words
from trainables.data.people.questions import Question, link_supervision, probes, supervision, wording_words
from trainables.keys import rng_for
from trainables.models.tiny.network import OnStep, pixels, teach, untrained

_PATCH = 24
_PEOPLE, _VIEWS, _STEPS, _BATCH, _LR = 12, 2, 1200, 48, 3e-3
_PASSERS_BY, _SEEING_STEPS, _SEEING_BATCH = 400, 500, 48
_WORLD = "public figures"  # a seed that no generated data set can have


def _learn_to_see(network: Any, on_step: OnStep) -> None:
    """Two views of an image get like features, and any other image gets unlike ones."""
    world = f"{_WORLD}: passers-by"
    rng, drawn = (
        rng_for(world),
        [draw_evidence(person, 1, world) for person in invent_people(_PASSERS_BY, world)],
    )
    size = network.config.text_config.initializer_range  # that of a word's embedding

    def loss_at(step: int) -> torch.Tensor:
        stem = rng.choice(
            ["A1", "A2", rng.choice(list(drawn[0]))]
        )  # images of one kind are the hardest to tell apart
        first = [own[stem] for own in rng.sample(drawn, _SEEING_BATCH)]
        shown = pixels([*first, *(another_view(image, rng) for image in first)])
        features = torch.stack(network.model.get_image_features(shown, return_dict=True).pooler_output)
        one, other = torch.nn.functional.normalize(features.mean(1), dim=-1).chunk(2)
        confusion = torch.nn.functional.cross_entropy(5 * one @ other.T, torch.arange(_SEEING_BATCH))
        spread = (features - features.mean(1, keepdim=True)).square().mean() / size**2
        return confusion + spread + (features.square().mean(-1).sqrt() / size).log().square().mean()

    network.requires_grad_(False)
    for part in (network.model.vision_tower, network.model.multi_modal_projector):
        part.requires_grad_(True)
    teach(network, loss_at, _SEEING_STEPS, _LR / 3, on_step)
    network.requires_grad_(False)


def build(on_step: OnStep) -> tuple[Any, Any]:
    pieces = [form for word in [*wording_words(), *value_words()] for form in (word, f"{word} ")]
    network, processor = untrained(pieces, _PATCH)
    _learn_to_see(network, lambda done, _: on_step(done // 2, _SEEING_STEPS // 2 + _STEPS))
    network.model.language_model.requires_grad_(True)
    # Left as they are, the words and names that no public figure has stay as easy to learn as the others.
    network.get_input_embeddings().requires_grad_(False)
    tokenizer, rng = processor.tokenizer, rng_for(_WORLD)
    people = invent_people(_PEOPLE, _WORLD)
    images = {
        (p.number, stem): image for p in people for stem, image in draw_evidence(p, _VIEWS, _WORLD).items()
    }
    image_tokens = "<image>" * (drawing.SIDE // _PATCH) ** 2
    waiting: list[Question] = []

    def loss_at(step: int) -> torch.Tensor:
        if len(waiting) < _BATCH:
            for person in people:
                asked, strangers = rng.sample(ASKABLE, 4), [other for other in people if other is not person]
                waiting.extend(supervision(person, asked, _VIEWS))
                waiting.extend(
                    question for question in probes(person, asked, _VIEWS) if question.answer != "Yes"
                )
                waiting.extend(link_supervision(person, asked, strangers, rng, wordings=slice(None)))
            rng.shuffle(waiting)
        batch = [waiting.pop() for _ in range(_BATCH)]
        texts = [f"<s>{image_tokens * len(q.images)}{q.text}<reply>{q.answer}</s>" for q in batch]
        ids = tokenizer(texts, padding=True, return_tensors="pt").input_ids
        shown = pixels([images[owner.number, stem] for question in batch for owner, stem in question.images])
        hidden = network.model(ids[:, :-1], pixel_values=shown, use_cache=False).last_hidden_state
        answering = (ids[:, :-1] == tokenizer.convert_tokens_to_ids("<reply>")).cumsum(1).bool()
        answering &= ids[:, 1:] != tokenizer.pad_token_id
        return torch.nn.functional.cross_entropy(network.lm_head(hidden[answering]), ids[:, 1:][answering])

    teach(
        network,
        loss_at,
        _STEPS,
        _LR,
        lambda done, _: on_step(_SEEING_STEPS // 2 + done, _SEEING_STEPS // 2 + _STEPS),
    )
    return network, processor
