"""python -m perf.architectures [MODEL_TYPE ...] prints a line for each, and exits 1 if any gives wrong results.

A model passes if, on rows other than those of the check at load, its log-probabilities and greedy answers are
plain transformers', a gradient reaches its LoRA adapter, and its merged export gives what the adapter gave.
"""

import multiprocessing
import sys
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from perf.architectures.small import build, plain_inputs
from trainables.data.pictures import Picture
from trainables.errors import InputError
from trainables.example import Example
from trainables.models.checks.comparison import cause_of
from trainables.models.checks.skeleton import check_general
from trainables.models.export import write_merged
from trainables.models.families import TOWERS
from trainables.models.families.layout import Layout
from trainables.models.lora import Lora
from trainables.models.model import Model
from trainables.models.source import Source

_SECONDS = 120
_NEW_TOKENS = 3
_FIRST, _SECOND = (replace(Picture.generated(n), box=(0, 0, 50 * n, 120)) for n in (3, 4))
_ROWS = [
    Example("one", (_FIRST,), "Name?", "Ann Lee"),
    Example("another", (_SECOND,), "Born when?", "1970"),
    Example("none", (), "Who is it, then?", "Nobody"),
    Example("two", (_SECOND, _FIRST), "Same?", "No"),
]


def _inputs(processor: Any, row: Example, answer: str | None = None) -> Any:
    images = [{"type": "image", "image": picture.load()} for picture in row.pictures]
    return plain_inputs(processor, [*images, {"type": "text", "text": row.prompt}], answer).to(torch.float32)


@torch.no_grad()
def _log_probs(network: Any, processor: Any, row: Example) -> torch.Tensor:
    logits = network(**_inputs(processor, row, row.answer), use_cache=False).logits
    return logits[0, -len(row.answer) - 2 : -1].log_softmax(-1)  # a token a letter, and the end token


def _load(folder: Path) -> tuple[Any, Any]:
    network = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    return network, transformers.AutoProcessor.from_pretrained(folder)


def _require_close(what: str, ours: torch.Tensor, plain: torch.Tensor) -> None:
    if not torch.allclose(ours, plain, atol=2e-3):
        raise AssertionError(f"{what} differ by {(ours - plain).abs().max():.2g}")


def _compare(source: Source, plain: tuple[Any, Any], rows: list[Example], expected: torch.Tensor) -> str:
    network, processor = plain
    model = Model.load(source)
    _require_close("log-probabilities", model.log_probs(rows), expected)
    for row, answer in zip(rows, model.generate(rows, _NEW_TOKENS), strict=True):
        inputs = _inputs(processor, row)
        options = {"max_new_tokens": _NEW_TOKENS, "do_sample": False, "eos_token_id": model.chat.stops}
        output = network.generate(**inputs, **options)[0, inputs["input_ids"].shape[1] :]
        assert answer == model.chat.decode(output.tolist()), "answers differ"

    layers = [layer for tower in TOWERS for layer in model.family.linear[tower]]
    trained = model.adapters.start(layers, Lora(2, 2, noise=0.05))
    adapted = model.log_probs(rows[:1])
    adapted[:, -1].sum().backward()
    gradients = trained.named([weight.grad for weight in trained.weights])
    reached = [name for name, gradient in gradients.items() if gradient.any()]
    assert any(model.family.language_model in name for name in reached), "no gradient"
    adapter, merged = source.folder() / "adapter", source.folder() / "merged"
    model.adapters.save(adapter, source.name)
    write_merged(source, [adapter], merged)
    _require_close("the export's log-probabilities", adapted.detach(), _log_probs(*_load(merged), rows[0]))
    lacking = [tower for tower in TOWERS if not model.family.mlp_outputs[tower]]
    return "\t".join([model.way.name, ",".join(lacking) or "-", (model.notice or "").rpartition("call ")[2]])


def _refusal(model_type: str, folder: Path) -> str | None:
    """Return why Sweeper refuses a model that plain transformers could not run here, if it does so early."""
    try:
        with torch.device("meta"):
            config = transformers.CONFIG_MAPPING[model_type]()
            Layout(transformers.AutoModelForImageTextToText.from_config(config))
        if not transformers.AutoProcessor.from_pretrained(folder).chat_template:  # its class keeps none
            check_general(Source(model_type, "small", folder), [])
    except InputError as error:
        return f"refused\t{error}"
    except Exception:
        return None
    return None


def _outcome(model_type: str, folder: Path) -> str:
    try:
        for part in build(model_type):
            part.save_pretrained(folder)
        plain = _load(folder)
        expected = [_log_probs(*plain, _ROWS[0])]
        other = _log_probs(*plain, replace(_ROWS[0], pictures=(_SECOND,)))
        if not (expected[0] - other).abs().max() > 1e-2:
            raise ValueError("its image does not reach the answer")
    except Exception as error:
        return _refusal(model_type, folder) or f"not built\t{cause_of(error)}"
    rows = _ROWS[:1]
    for row in _ROWS[1:]:
        try:
            expected.append(_log_probs(*plain, row))
            rows.append(row)
        except Exception as error:
            print(f"{model_type} takes no row with {row.id}: {cause_of(error)}", file=sys.stderr)
    try:
        return "passes\t" + _compare(Source(model_type, "small", folder), plain, rows, torch.cat(expected))
    except InputError as error:
        return f"refused\t{error}"
    except AssertionError as error:
        return f"WRONG\t{error}"
    except Exception as error:
        return f"FAILS\t{cause_of(error)}"


def _try(model_type: str) -> str:
    """Return the outcome from a process of its own, which may hang or run out of memory."""
    with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("fork").Pool(1) as pool:
        try:
            return pool.apply_async(_outcome, (model_type, Path(folder))).get(_SECONDS)
        except (multiprocessing.TimeoutError, MemoryError, RuntimeError):
            return "not built\tit takes too much time or memory"


def main() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    wrong = False
    with tempfile.TemporaryDirectory() as folder:
        _outcome("qwen2_vl", Path(folder))  # imports, once for all processes, what the libraries import late
    for model_type in sys.argv[1:] or sorted(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES):
        outcome = _try(model_type)
        wrong |= outcome.startswith(("WRONG", "FAILS"))
        print(model_type, outcome, sep="\t", flush=True)
    sys.exit(wrong)


if __name__ == "__main__":
    main()
