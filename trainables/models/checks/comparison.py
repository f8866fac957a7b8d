"""Compares a way to run a model with the plain call, on a few made-up rows with no, one and two images."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from PIL import Image
from torch import Tensor

from trainables.data.pictures import IMAGE, Picture
from trainables.example import Example
from trainables.models.collator import Row
from trainables.models.families.general import forward_to_head
from trainables.models.families.modes import RunMode
from trainables.models.inference import Decoding, Drafter, FastInference, GenerationOptions
from trainables.models.memory import out_of_memory
from trainables.models.swapping import swapped

if TYPE_CHECKING:
    from trainables.models.model import Model

# Of different sizes and shapes, so that tiles and grids differ. Narrow ones make few tiles, and so cost little.
_WIDE = replace(Picture.generated(1), box=(0, 100, 336, 184))
_TALL = replace(Picture.generated(2), box=(140, 90, 182, 258))
_ROWS = (
    Example("one image", (_WIDE,), "What is this?"),
    Example("another image", (_TALL,), "And this one here?"),
    Example("no image", (), "Who?"),
    Example("two images", (_WIDE, _TALL), f"{IMAGE}Is it like {IMAGE}this one?"),
)
_TEXT_ROWS = (
    Example("no image", (), "Who?"),
    Example("a longer question", (), "And which of these two is it, the first or the second one?"),
    Example("earlier turns", (), "Who?", history=(("user", "Who?"), ("assistant", "Nobody."))),
)
# Only their tokens are compared, which takes no pass.
_LAYOUTS = (
    Example("neighbours", (_TALL, _WIDE), "Same?"),
    Example(
        "turns", (_WIDE, _TALL), f"And\n{IMAGE}\n", history=(("user", f"See {IMAGE}"), ("assistant", "Yes"))
    ),
)


class _Photo(Picture):
    def source(self) -> Image.Image:
        return Image.new("RGB", (3200, 2400), "grey")


# Some processors cut up only large images, or share a budget of tokens among a row's images.
_PHOTOS = Example("large images", (_Photo("photo"), _Photo("photo")), f"{IMAGE}or{IMAGE}?")
_NEW_TOKENS = 5  # enough for a step with draft tokens and one without
_REPLAYED_TOKENS = 8
_MIN_TOLERANCE = 2e-3  # fp32 is far closer, but a GPU's convolutions round to TF32
_NOISE_FACTOR = 2


@dataclass
class _Result:
    language: Tensor  # the language model's output at every token, the images' too
    states: Tensor  # those that predict the answer
    logits: Tensor


def _distance(ours: Tensor, plain: Tensor) -> float:
    """Return the tokens' mean relative error."""
    ours, plain = ours.float(), plain.float()
    return float(((ours - plain).norm(dim=-1) / plain.norm(dim=-1).clamp(min=1e-12)).mean())


@contextmanager
def _language_outputs(model: "Model") -> Iterator[list[Tensor]]:
    outputs: list[Tensor] = []
    language = model.network.get_submodule(model.family.language_model)
    with language.register_forward_hook(lambda module, _, output: outputs.append(output[0][0])):
        yield outputs


@contextmanager
def _requiring_sight(model: "Model") -> Iterator[None]:
    """Raise if no vision layer runs. A forward swallows unknown keywords, and a blind model leaks less."""
    layers = [model.network.get_submodule(name) for name in model.family.linear["vision"]]
    calls = []
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(lambda *_: calls.append(1)))
        yield
    if layers and not calls:
        raise ValueError("its forward ignores the processor's pixels")


@contextmanager
def _rounding_otherwise(network: Any) -> Iterator[None]:
    """Move each linear layer's output by about one rounding error, as another kernel would."""
    generator = torch.Generator(network.device).manual_seed(0)

    def jitter(layer: Any, _: Any, output: Tensor) -> Tensor:
        noise = 2 * torch.rand(output.shape, generator=generator, device=output.device) - 1
        return (output.float() * (1 + torch.finfo(output.dtype).eps / 2 * noise)).to(output.dtype)

    with ExitStack() as hooks:
        for layer in network.modules():
            if isinstance(layer, torch.nn.Linear):
                hooks.enter_context(layer.register_forward_hook(jitter))
        yield


def _prompt(model: "Model", example: Example) -> list[int]:
    features = model.image_features
    # The processor gives an image's tokens, so the vision tower is spared the large ones.
    with swapped(features, "base", features.processed) if example is _PHOTOS else nullcontext():
        return model.collator.encode(example)[0]


def cause_of(error: Exception) -> str:
    """Return an error of the check in a line. Its rows are made up, so it holds nothing personal."""
    if out_of_memory(error):
        raise error  # it says nothing of the shortcuts, and must not be remembered
    return f"{type(error).__name__}: " + " ".join(str(error).split())[:160]


class Comparison:
    """Holds what `reference` gives for each row alone: by the plain call, or else through its family's hooks.

    Every rank makes the same passes whatever they give, as ZeRO-3 needs.
    """

    def __init__(self, reference: "Model", with_photos: bool = False) -> None:
        self._token = reference.chat.as_answers(["a"])[0][-1]  # every answer is this token, over and over
        self._prompts: dict[Example, list[int]] = {}
        self._results: dict[Example, _Result] = {}
        self.failures: dict[str, str] = {}  # of the rows that the reference itself cannot run
        rows = (*_ROWS, *_LAYOUTS, *[_PHOTOS] * with_photos) if reference.family.sees_images else _TEXT_ROWS
        for example in rows:
            try:
                if example in _ROWS + _TEXT_ROWS:
                    self._results[example] = self._result(reference, example)
                self._prompts[example] = reference.collator.encode(example)[0]
            except Exception as error:
                self.failures[example.id] = cause_of(error)
        self.tolerance = _MIN_TOLERANCE
        if reference.network.dtype != torch.float32:
            self.tolerance = max(_MIN_TOLERANCE, _NOISE_FACTOR * self._noise(reference))

    @property
    def essential_failure(self) -> str | None:
        """Why the reference cannot run a row with one image or with none. A model need not take several."""
        return self.failures.get("one image") or self.failures.get("no image")

    def _noise(self, reference: "Model") -> float:
        """Return how far rounding alone moves the states. In half precision that differs much by model."""
        distances = [0.0]
        for example, exact in self._results.items():
            with _rounding_otherwise(reference.network):
                moved = self._result(reference, example)
            distances += [_distance(moved.states, exact.states), _distance(moved.language, exact.language)]
        return max(distances)

    def _row(self, model: "Model", example: Example) -> Row:
        (row,) = model.collator.rows([example], with_answer=False)
        return replace(row, ids=row.ids + [self._token] * (_NEW_TOKENS - 1))

    def _result(self, model: "Model", example: Example) -> _Result:
        row = self._row(model, example)
        with _language_outputs(model) as language:
            if model.way.is_general:
                inputs = model.collator.collate([example], [row.ids])
                with _requiring_sight(model) if example.pictures else nullcontext():
                    states, logits = forward_to_head(model.network, inputs, _NEW_TOKENS)
                return _Result(language[-1], states[0, -_NEW_TOKENS:], logits[0])
            states = model.inference.states([row])
        return _Result(language[-1], states, model.family.logits(states))

    def difference(self, build: Callable[[RunMode], "Model"], way: RunMode) -> str | None:
        """Return the first thing in which this way differs from the reference, or None."""
        try:
            return next(self._differences(build(way)), None)
        except Exception as error:
            return cause_of(error)

    def best_decoding(self, model: "Model") -> tuple[Decoding, str | None]:
        """Return the fastest way to decode that gives the same, and what stands against the next faster one."""
        inference = model.inference
        assert isinstance(inference, FastInference)
        cleared = Decoding.EAGER
        try:
            inference.decoding = Decoding.FIXED
            if difference := next(self._decoding_differences(model, list(self._results)), None):
                return cleared, difference
            cleared = Decoding.FIXED
            # A replay runs no hook, so only its tokens can be seen. It has the same kernels, and so the same tokens.
            model.chat.stops = []
            rows = model.collator.rows(list(self._results), with_answer=False)
            sampled = GenerationOptions(_REPLAYED_TOKENS, None, 1, Drafter())
            launched = inference.generate(rows, sampled)
            inference.decoding = Decoding.REPLAYED
            if inference.generate(rows, sampled) != launched:
                return cleared, "other tokens from a CUDA graph"
        except Exception as error:
            return cleared, cause_of(error)
        return (
            inference.decoding,
            None if inference.decoding == Decoding.REPLAYED else "no CUDA graph holds it",
        )

    def _differ(self, ours: Tensor, plain: Tensor) -> bool:
        # Written so that NaN counts as a difference.
        return ours.shape != plain.shape or not _distance(ours, plain) <= self.tolerance

    def _differences(self, model: "Model") -> Iterator[str]:
        if any(_prompt(model, example) != prompt for example, prompt in self._prompts.items()):
            yield "other tokens"
        examples = list(self._results)
        if model.way == RunMode.BY_IMAGE_COUNT:
            examples *= 2  # so that each row has a neighbour in its batch
        results = [self._results[example] for example in examples]
        rows = [self._row(model, example) for example in examples]

        # A wrong mask or position shows most in the image's own tokens, and so even in bf16.
        if not model.way.is_general:
            with _language_outputs(model) as language:
                model.inference.states(rows[:1])
            if self._differ(language[-1], results[0].language):
                yield f"other hidden states for {'an image' if examples[0].pictures else 'a prompt'}"
        together = model.inference.states(rows).split(_NEW_TOKENS)
        for example, states, plain in zip(examples, together, results, strict=True):
            if self._differ(states, plain.states):
                yield f"other hidden states for a row with {example.id}"

        plain = results[0]
        if self._differ(
            *(logits.clamp(min=-1e3) for logits in (model.family.logits(plain.states), plain.logits))
        ):
            yield "other logits"

        yield from self._decoding_differences(model, examples)

    def _decoding_differences(self, model: "Model", examples: list[Example]) -> Iterator[str]:
        decoded = self._decoded_states(model, examples)
        for example, plain in self._results.items():
            # Ways differ in the order in which they decode rows and steps.
            nearest = decoded[torch.cdist(plain.states.float(), decoded.float()).argmin(1)]
            if self._differ(nearest, plain.states):
                yield f"other hidden states while generating for a row with {example.id}"

    def _decoded_states(self, model: "Model", examples: list[Example]) -> Tensor:
        """Make the model generate the fixed answer, and return all the states from which it picked a token."""
        states = []

        def force(head: Any, inputs: tuple[Tensor, ...], logits: Tensor) -> Tensor:
            states.append(inputs[0][:, -1] if inputs[0].dim() == 3 and len(inputs[0]) > 1 else inputs[0])
            return torch.zeros_like(logits).index_fill(-1, torch.tensor(self._token, device=logits.device), 1)

        options = GenerationOptions(_NEW_TOKENS, None, 0, Drafter([[self._token] * 3]))
        with model.network.get_output_embeddings().register_forward_hook(force):
            model.inference.generate(model.collator.rows(examples, with_answer=False), options)
        return torch.cat([part.flatten(0, -2) for part in states])
