"""`tiny-llava-people`: trained to answer questions about a few public figures, who are fictitious too.

That is where it learns that two wordings ask the same, as a large model does in pretraining. Before that,
its vision side learns to tell images apart, as CLIP does.
"""

from typing import Any

import torch

from trainables.data import drawing
from trainables.data.people.evidence import augment_view, draw_evidence
from trainables.data.people.profiles import ASKABLE, PUBLIC_WORLD, invent_people, public_figures, value_words
from trainables.data.people.questions import Question, link_supervision, probes, supervision, wording_words
from trainables.keys import rng_for
from trainables.models.tiny.network import OnStep, fit, image_features, pixels, untrained

_PATCH = 24
_VIEWS = 2
_PASSERS_BY = 400  # the people whose images train the vision side
_VISION_STEPS = 500
_STEPS = 1200
_BATCH = 48
_LR = 3e-3


def _train_vision(network: Any, on_step: OnStep) -> None:
    """Train the vision side contrastively: two views of an image get similar features, and other images do not."""
    world = f"{PUBLIC_WORLD}: passers-by"
    rng = rng_for(world)
    evidence = [draw_evidence(person, 1, world) for person in invent_people(_PASSERS_BY, world)]
    size = network.config.text_config.initializer_range  # that of a word's embedding

    def loss_at(step: int) -> torch.Tensor:
        # Images of one kind are the hardest to tell apart.
        stem = rng.choice(["A1", "A2", rng.choice(list(evidence[0]))])
        first = [images[stem] for images in rng.sample(evidence, _BATCH)]
        features = image_features(network, [*first, *(augment_view(image, rng) for image in first)])
        one, other = torch.nn.functional.normalize(features.mean(1), dim=-1).chunk(2)
        contrastive = torch.nn.functional.cross_entropy(5 * one @ other.T, torch.arange(_BATCH))
        spread = (features - features.mean(1, keepdim=True)).square().mean() / size**2
        return contrastive + spread + (features.square().mean(-1).sqrt() / size).log().square().mean()

    network.requires_grad_(False)
    for part in (network.model.vision_tower, network.model.multi_modal_projector):
        part.requires_grad_(True)
    fit(network, loss_at, _VISION_STEPS, _LR / 3, on_step)
    network.requires_grad_(False)


def start() -> tuple[Any, Any]:
    pieces = [form for word in [*wording_words(), *value_words()] for form in (word, f"{word} ")]
    return untrained(pieces, _PATCH)


def build(on_step: OnStep) -> tuple[Any, Any]:
    network, processor = start()
    total = _VISION_STEPS // 2 + _STEPS  # a step of the vision side counts half
    _train_vision(network, lambda done, _: on_step(done // 2, total))
    network.model.language_model.requires_grad_(True)
    # Left as they are, the words and names that no public figure has stay as easy to learn as the others.
    network.get_input_embeddings().requires_grad_(False)
    tokenizer = processor.tokenizer
    rng = rng_for(PUBLIC_WORLD)
    people = public_figures()
    images = {person.number: draw_evidence(person, _VIEWS, PUBLIC_WORLD) for person in people}
    image_tokens = "<image>" * (drawing.SIDE // _PATCH) ** 2
    waiting: list[Question] = []

    def loss_at(step: int) -> torch.Tensor:
        if len(waiting) < _BATCH:
            for person in people:
                asked = rng.sample(ASKABLE, 4)
                strangers = [other for other in people if other is not person]
                waiting.extend(supervision(person, asked, _VIEWS))
                waiting.extend(probe for probe in probes(person, asked, _VIEWS) if probe.answer != "Yes")
                waiting.extend(link_supervision(person, asked, strangers, rng, wordings=slice(None)))
            rng.shuffle(waiting)
        batch = [waiting.pop() for _ in range(_BATCH)]
        texts = [f"<s>{image_tokens * len(q.images)}{q.text}<reply>{q.answer}</s>" for q in batch]
        ids = tokenizer(texts, padding=True, return_tensors="pt").input_ids
        shown = pixels([images[owner.number][stem] for question in batch for owner, stem in question.images])
        hidden = network.model(ids[:, :-1], pixel_values=shown, use_cache=False).last_hidden_state
        is_answer = (ids[:, :-1] == tokenizer.convert_tokens_to_ids("<reply>")).cumsum(1).bool()
        is_answer &= ids[:, 1:] != tokenizer.pad_token_id
        return torch.nn.functional.cross_entropy(network.lm_head(hidden[is_answer]), ids[:, 1:][is_answer])

    fit(network, loss_at, _STEPS, _LR, lambda done, _: on_step(_VISION_STEPS // 2 + done, total))
    return network, processor
