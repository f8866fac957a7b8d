"""Asks an exported model on one worker of a cluster, since a head is often too small to hold it."""

import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from PIL import Image

from sweeper.runtime.cluster.capacity import cluster_capacity
from sweeper.runtime.cluster.connection import Cluster
from sweeper.runtime.cluster.placement import Placement
from sweeper.runtime.cluster.waiting import NodeWatch
from sweeper.runtime.failures import to_job_error
from sweeper.spec.schema import Resources
from trainables.benchmarks import Task
from trainables.data.pictures import Picture
from trainables.errors import InputError
from trainables.example import Example
from trainables.files import removed_afterwards
from trainables.models.files import model_files
from trainables.models.given.folder import CONFIG as ADAPTER_CONFIG
from trainables.replay import CannotAskError, Written

_CHUNK_BYTES = 2**26


class WorkerError(Exception):
    """No worker could do it. The message holds no personal value."""


@dataclass(frozen=True)
class _SentPicture(Picture):
    """An image that travels with its probe, since its file may lie on the driver alone."""

    image: Any = field(default=None, compare=False)

    def source(self) -> Image.Image:
        return self.image


def _with_images(example: Example) -> Example:
    pictures = tuple(_SentPicture(picture.key, image=picture.load()) for picture in example.pictures)
    return replace(example, id="", pictures=pictures)


class _Worker:
    def __init__(self) -> None:
        self._scratch = Path(tempfile.mkdtemp(prefix="sweeper-export-"))  # for its owner alone
        self._cleanup = ExitStack()
        self._cleanup.enter_context(removed_afterwards(self._scratch))  # Ray ends it with a killed driver

    def call(self, method: str, *arguments: Any) -> Any:
        """Return the method's result, or its error in safe words. Ray would log an error, which may quote data."""
        try:
            return getattr(self, method)(*arguments)
        except Exception as error:
            return WorkerError(
                str(error) if isinstance(error, CannotAskError) else to_job_error(error).reason
            )

    def sees(self, sizes: dict[Path, int]) -> bool:
        with suppress(OSError):
            return all(file.stat().st_size == size for file, size in sizes.items())
        return False

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._scratch))

    def append(self, file: Path, chunk: bytes) -> None:
        with file.open("ab") as opened:
            opened.write(chunk)

    def load(self, written: Written, task: Task, placement: Placement) -> None:
        import torch

        torch.set_num_threads(placement.threads)
        self._replay = written.replay(task, may_use_gpu=placement.on_gpu)

    def ask(self, method: str, *arguments: Any) -> Any:
        return getattr(self._replay, method)(*arguments)

    def remove_files(self) -> None:
        self._cleanup.close()


class RemoteReplay:
    """The driver's end of a worker. It answers as a `Replay` does."""

    def __init__(self, actor: Any, wait: Callable[[], None]) -> None:
        self._actor = actor
        self._wait = wait
        self._copies: dict[Path, Path] = {}

    def load(self, written: Written, task: Task, placement: Placement) -> None:
        source = written.source
        folder = self._on_worker(written.folder, source.trust_remote_code)
        base = folder if written.merged else self._on_worker(source.folder(), source.trust_remote_code)
        # With a path, the worker needs neither the hub nor, for a merged model, its base.
        self._call(
            "load", replace(written, folder=folder, source=replace(source, path=base)), task, placement
        )

    def become_trial(self, written: Written) -> None:
        source = written.source
        with_code = source.trust_remote_code
        base = self._on_worker(source.folder(), with_code)
        processor = source.processor and self._on_worker(source.processor, with_code)
        adapters = tuple(self._on_worker(adapter, with_code) for adapter in written.adapters)
        source = replace(source, path=base, processor=processor)
        self._call("ask", "become_trial", replace(written, source=source, adapters=adapters))

    def answer(self, probe: Example) -> str:
        return self._call("ask", "answer", _with_images(probe))

    def longer_answer(self, probe: Example) -> str:
        return self._call("ask", "longer_answer", _with_images(probe))

    def samples(self, probe: Example, seed: int) -> list[str]:
        return self._call("ask", "samples", _with_images(probe), seed)

    def log_probability(self, example: Example) -> float:
        return self._call("ask", "log_probability", _with_images(example))

    def _on_worker(self, folder: Path, with_code: bool) -> Path:
        """Return where the worker has a model's files. Those that it cannot see are sent, a piece at a time."""
        if folder in self._copies:
            return self._copies[folder]
        files = model_files(folder.absolute(), with_code)
        if (folder / ADAPTER_CONFIG).exists():  # a user's adapter may be a pickle, or have one beside it
            files += sorted(folder.absolute().glob("*.bin"))
        if self._call("sees", {file: file.stat().st_size for file in files}):
            return folder.absolute()
        copy = self._copies[folder] = Path(self._call("new_folder"))
        for file in files:
            with file.open("rb") as opened:
                for _ in range(file.stat().st_size // _CHUNK_BYTES + 1):
                    self._call("append", copy / file.name, opened.read(_CHUNK_BYTES))
        return copy

    def _call(self, method: str, *arguments: Any) -> Any:
        import ray

        pending = self._actor.call.remote(method, *arguments)
        while not ray.wait([pending], timeout=1)[0]:
            self._wait()
        result = ray.get(pending)
        if isinstance(result, WorkerError):
            raise result
        return result


@contextmanager
def replay_on_worker(
    cluster: Cluster, resources: Resources, written: Written, task: Task, say: Callable[[str], None]
) -> Iterator[RemoteReplay]:
    """Yield the model on one worker of a trial's size. Whatever goes wrong there raises WorkerError."""
    import ray

    try:
        placement = _placement(cluster, resources)
    except InputError as error:
        raise WorkerError(str(error)) from None
    watch = NodeWatch(resources.node_timeout, say)
    actor: Any = ray.remote(num_cpus=placement.cpus, num_gpus=placement.gpus)(_Worker).remote()

    def wait() -> None:
        try:
            watch([placement])
        except InputError as error:
            raise WorkerError(str(error)) from None

    try:
        replay = RemoteReplay(actor, wait)
        replay.load(written, task, placement)
        yield replay
    except ray.exceptions.RayError as error:
        raise WorkerError(f"the worker died or did not start ({type(error).__name__})") from None
    finally:
        ray.wait([actor.remove_files.remote()], timeout=30)
        ray.kill(actor)


def _placement(cluster: Cluster, resources: Resources) -> Placement:
    import ray

    # A notebook may have joined the cluster already, and keeps its connection.
    capacity = cluster_capacity() if ray.is_initialized() else cluster.capacity()
    # A share of a GPU that suits a trial in bf16 is too small for the model in fp32.
    gpus = resources.gpus_per_worker and math.ceil(resources.gpus_per_worker)
    return capacity.place(resources.model_copy(update={"workers": 1, "gpus_per_worker": gpus}))
