"""Answers lmms-eval's requests through the model's own chat template, greedily."""

import hashlib
import io
from typing import Any, NoReturn

from more_itertools import always_iterable, map_reduce
from PIL import Image

from trainables.data.chats.images import EmbeddedPicture
from trainables.data.pictures import IMAGE, Picture
from trainables.errors import InputError
from trainables.example import Example
from trainables.models.model import Model

_NEW_TOKENS = 128  # where a task names no limit


def _picture(image: Any) -> Picture:
    if not isinstance(image, Image.Image):
        raise InputError("harness.tasks: one of them has video or audio, and only images can be shown.")
    data = io.BytesIO()
    image.convert("RGB").save(data, "PNG", compress_level=1)
    return EmbeddedPicture(hashlib.sha256(data.getvalue()).hexdigest()[:16], data=data.getvalue())


def for_lmms_eval(model: Model) -> Any:
    from lmms_eval.api.model import lmms

    class Wrapped(lmms):
        def _row(self, request: Any) -> Example:
            prompt, _, to_images, number, task, split = request.args
            document = self.task_dict[task][split][number]
            pictures = tuple(map(_picture, to_images(document) or ()))
            if pictures and not model.family.sees_images:
                raise InputError(f"harness.tasks: {task} has images, and this language model reads none.")
            return Example(f"{task} {number}", pictures, prompt.replace("<image>", IMAGE))

        def generate_until(self, requests: list[Any]) -> list[str]:
            answers = {}
            for limit, same in map_reduce(
                requests, lambda r: r.args[1].get("max_new_tokens", _NEW_TOKENS)
            ).items():
                outputs = model.generate([self._row(request) for request in same], limit)
                for request, output in zip(same, outputs, strict=True):
                    for stop in always_iterable(request.args[1].get("until")):
                        output = output.partition(stop)[0]
                    answers[id(request)] = output
            return [answers[id(request)] for request in requests]

        def loglikelihood(self, requests: list[Any]) -> NoReturn:
            # lmms-eval 0.7 turns any model's likelihoods into text, and then cannot score them.
            raise InputError(
                "harness.tasks: of lmms-eval's, only those of output_type generate_until can run."
            )

        generate_until_multi_round = loglikelihood

    return Wrapped()
