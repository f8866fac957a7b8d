"""Chooses the fastest way to run a model that equals the plain call, and remembers it for the other workers."""

import inspect
import json
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import transformers
from filelock import FileLock

from trainables.distributed.ranks import Ranks
from trainables.errors import InputError
from trainables.files import atomic_write
from trainables.keys import file_key, key_of
from trainables.models.checks.comparison import Comparison
from trainables.models.families import Family
from trainables.models.families.general import General
from trainables.models.families.modes import RunMode
from trainables.models.inference import Decoding, FastInference
from trainables.models.memory import is_partitioned
from trainables.models.refusals import is_in_transformers
from trainables.models.source import Source

if TYPE_CHECKING:
    from trainables.models.model import Model

_VERSION = 4  # raise it when the comparison or a shortcut changes
Build = Callable[[RunMode], "Model"]


@dataclass(frozen=True)
class Choice:
    way: RunMode
    notice: str | None = None  # why a faster way was not taken
    decoding: Decoding = Decoding.EAGER


_in_this_process: dict[object, Choice] = {}


def choose(family: Family, source: Source, build: Build, folder: Path | None, partitioned: bool) -> Choice:
    """Return the choice that is kept in `folder`, or make it. The ranks of a partitioned model call this together."""
    key = _key(family, source)
    file = folder / "checks" / f"{key}.json" if folder else None
    if partitioned:
        # Either every rank reads it or every rank makes the passes, and none holds the lock meanwhile.
        ranks = Ranks.current()
        choice = ranks.gather(_read(file))[0]
        choice = choice or max(ranks.gather(_compare(family, source, build)), key=lambda choice: choice.way)
        return _write(file, choice)
    if file is None:
        loaded = key, source.path, type(family)
        if loaded not in _in_this_process:
            _in_this_process[loaded] = _compare(family, source, build)
        return _in_this_process[loaded]
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(file.with_suffix(".lock")):
        return _read(file) or _write(file, _compare(family, source, build))


def _key(family: Family, source: Source) -> str:
    """Return a hash of all that the choice depends on, which includes the code of a plugin's family."""
    code = []
    for kind in type(family).__mro__[:-1]:
        module = sys.modules.get(kind.__module__)
        with suppress(OSError, TypeError):  # as for a class that was typed at a prompt
            code.append(file_key(Path(inspect.getfile(module or kind))))
    versions = _VERSION, torch.__version__, transformers.__version__
    return key_of(source.key, type(family).__qualname__, code, family.network.device.type, versions)


def _read(file: Path | None) -> Choice | None:
    with suppress(OSError, ValueError, TypeError):
        if file:
            way, notice, decoding = json.loads(file.read_bytes())
            return Choice(RunMode(way), notice, Decoding(decoding))
    return None


def _write(file: Path | None, choice: Choice) -> Choice:
    if file and _read(file) != choice:
        file.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(file, durable=False) as temporary:
            temporary.write_text(json.dumps(astuple(choice)), encoding="utf-8")
    return choice


def _plain_call(family: Family, source: Source, build: Build) -> Comparison | None:
    """Return the comparison with the plain call, or None if the model can be run only through its family."""
    if isinstance(family, General):
        comparison = Comparison(build(RunMode.ALONE), with_photos=source.inference == "fast")
        if comparison.essential_failure:
            raise InputError(
                f"{source.name} cannot be run by its processor, its chat template and its own forward, with "
                f"one image and with none ({comparison.essential_failure}). It needs a family under `plugins`."
            )
        return comparison
    has_own_loader = family.load.__module__ != Family.__module__
    if has_own_loader and not is_in_transformers(family.network.config.model_type):
        return None
    try:
        reference = build(RunMode.ALONE)
    except Exception:  # a checkpoint's own code may lack anything that the general family looks for
        return None
    is_plugin = not type(family).__module__.startswith("trainables.")
    comparison = Comparison(reference, with_photos=is_plugin)
    return None if "one image" in comparison.failures else comparison


@torch.no_grad()
def _compare(family: Family, source: Source, build: Build) -> Choice:
    packs = source.inference == "fast" and FastInference.supports(family)
    comparison = _plain_call(family, source, build)
    if comparison is None:
        if not packs:
            return Choice(RunMode.CACHED)
        # The family is then the only account of this model, so packing is held to its padded batches.
        padded = Comparison(build(RunMode.CACHED))
        difference = padded.essential_failure or padded.difference(build, RunMode.PACKED)
        return _slower(source, RunMode.CACHED, difference) if difference else _packed(source, padded, build)

    ways = [way for way in RunMode if packs or way != RunMode.PACKED]
    # Guessed shortcuts must not take rows that the plain call refuses.
    if isinstance(family, General) and (source.inference != "fast" or comparison.failures):
        ways = [way for way in ways if way.is_general]
    last_difference = None
    for way in ways:
        difference = comparison.difference(build, way)
        if difference is None and way == RunMode.PACKED:
            return _packed(source, comparison, build)
        if difference is None:
            return _slower(source, way, last_difference) if last_difference else Choice(way)
        last_difference = difference
    raise InputError(
        f"{source.name} does not generate as its forward pass predicts, even one row at a time "
        f"({last_difference}). It needs a family under `plugins`."
    )


def _packed(source: Source, comparison: Comparison, build: Build) -> Choice:
    """Return the choice for a model that packs, with the fastest way to decode that gives the same."""
    model = build(RunMode.PACKED)
    # Under ZeRO-3 the weights move, and a CUDA graph would keep reading where they were.
    if not model.saves_launches or is_partitioned(model.network):
        return Choice(RunMode.PACKED)
    decoding, difference = comparison.best_decoding(model)
    slower = "launches each kernel of a decoding step from Python"
    notice = difference and f"{source.name} {slower}. A faster way did not give the same ({difference})."
    return Choice(RunMode.PACKED, notice, decoding)


def _slower(source: Source, way: RunMode, difference: str) -> Choice:
    cause = f"A faster way did not equal the plain call ({difference})"
    return Choice(way, f"{source.name} runs {way.description}. {cause}.")
