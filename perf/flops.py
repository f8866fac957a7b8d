"""Counts the FLOPs of the passes that the recipe made, and of the least that gives the same results.

A token costs two FLOPs for each weight, and its attention four for each earlier token, block and unit of width.
A backward pass through frozen weights costs the same again, and through attention twice as much. The least
reads each image once, each teacher row once a sweep, and each beginning once while the weights stand still.
Adapters, norms and activation functions are left out.
"""

import time
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any


class Counter:
    def __init__(self, config: Any) -> None:
        import torch
        import transformers

        with torch.device("meta"):
            network = transformers.AutoModelForImageTextToText.from_config(config)
        text, vision = config.text_config, config.vision_config

        def weights(*parts: str) -> int:
            linear = (item for item in network.named_modules() if isinstance(item[1], torch.nn.Linear))
            return sum(layer.weight.numel() for name, layer in linear if any(part in name for part in parts))

        patches = (vision.image_size // vision.patch_size) ** 2
        self._image_token = config.image_token_id
        self._token, self._head = 2 * weights("language_model", "text_model"), 2 * weights("lm_head")
        self._pair = 4 * text.num_hidden_layers * text.hidden_size
        self._image = 2 * patches * weights("vision_")
        self._image += 4 * vision.num_hidden_layers * vision.hidden_size * patches**2

    def _tokens(self, places: Iterable[int], trains: bool) -> float:
        return sum(self._token * (1 + trains) + self._pair * (1 + 2 * trains) * place for place in places)

    def recipe(self, processes: list[Any]) -> float:
        total = 0.0
        for kind, rows in chain.from_iterable(processes):
            for pictures, ids, wanted in rows:
                total += len(pictures) * self._image + self._tokens(range(len(ids)), kind == "student")
                total += self._head * (wanted if kind == "probe" else len(ids)) * (1 + (kind == "student"))
        return total

    def least(self, processes: list[Any]) -> float:
        images = {key for passes in processes for _, rows in passes for row in rows for key in row[0]}
        total, teacher_prefixes = float(len(images) * self._image), dict[Any, Any]()
        for passes in processes:
            probe_prefixes: dict[Any, Any] = {}
            for kind, rows in passes:
                known = teacher_prefixes if kind == "teacher" else probe_prefixes if kind == "probe" else {}
                probe_prefixes = probe_prefixes if kind == "probe" else {}
                for pictures, ids, wanted in rows:
                    new = list(self._unseen(known, pictures, ids))
                    total += self._tokens(new, kind == "student")
                    total += self._head * min(wanted, len(new)) * (1 + (kind == "student"))
        return total

    def _unseen(self, known: dict[Any, Any], pictures: list[str], ids: list[int]) -> Iterator[int]:
        """The places at which a row leaves all that the tree `known` holds. They are added to it."""
        each, shown = ids.count(self._image_token) // max(1, len(pictures)), 0
        for place, token in enumerate(ids):
            key: object = token
            if token == self._image_token and pictures:
                key, shown = pictures[min(shown // each, len(pictures) - 1)], shown + 1
            if key not in known:
                yield place
            known = known.setdefault(key, {})


def peak_rate() -> float:
    """FLOPs a second of one thread in a large fp32 matrix product, as Sweeper computes it."""
    import torch

    from trainables.models.inference import products

    torch.set_num_threads(1)
    layer = torch.nn.Linear(2048, 2048).requires_grad_(False)
    if products.is_faster_here():
        products.install(layer)
    matrix, times = torch.randn(2048, 2048), []
    for _ in range(6):
        began = time.perf_counter()
        layer(matrix)
        times.append(time.perf_counter() - began)
    return 2 * 2048**3 / min(times)
