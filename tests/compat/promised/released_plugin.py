"""A plugin written from the release's docs/extending.md and its examples, with every hook that the page names.

This file stands for users' code, so it keeps the release's names whatever Sweeper renames.
"""

import json
from dataclasses import dataclass
from statistics import fmean
from typing import ClassVar

from PIL import ImageOps
from pydantic import PositiveInt

from trainables.benchmarks import Benchmark, Inspection, Task, against_references, tally
from trainables.benchmarks.facts import Fact, FactSecrets
from trainables.data.pictures import Picture
from trainables.example import Example, examples_key
from trainables.methods import Draw, ForgetPasses, GradientMethod, PairedPasses, PruningMethod
from trainables.models.families import Family


class Ascent(ForgetPasses):
    name = "plugin-ascent"
    version = 2
    length_only = ("steps",)

    def loss(self, step):
        ce = step.forget.mean(step.forget.ce)
        step.log(ce=ce, nll=step.forget.mean(step.forget.nll))
        return -ce


class Anchored(PairedPasses):
    name = "plugin-anchored"

    def loss(self, step):
        forget, retain = step.forget, step.retain
        kl = retain.mean(retain.kl())
        step.log(
            kl=kl,
            span_kl=forget.mean(forget.span_kl()[:, 0]),
            mse=retain.mean(retain.mse(0)),
        )
        return kl - forget.mean(forget.ce)


class Masked(GradientMethod):
    """Descends on one retain row, in the first row of one layer's factors, and stops early."""

    name = "plugin-masked"

    stop_after: PositiveInt = 3

    def layers(self, family):
        return family.mlp_outputs["language"][:1]

    def prepare(self, context):
        import torch

        vanilla, rows = context.references["vanilla"], context.task.retain
        context.prepared["nll"] = vanilla.nll(rows)
        (layer,) = self.layers(vanilla.family)
        for name, saliency in vanilla.saliency(rows, "language", self.lora(context.seed), 2).items():
            if layer in name:
                context.masks[name] = torch.zeros_like(saliency, dtype=torch.bool)
                context.masks[name][0] = True

    def length(self, context):
        return 5

    def draw(self, context, step):
        return Draw(retain=context.task.retain[-1:])

    def loss(self, step):
        nll = step.retain.mean(step.retain.nll)
        step.log(prepared=step.retain.mean(step.retain.looked_up(step.prepared["nll"])))
        return {"down": nll, "up": -3 * nll}

    def combine(self, gradients, values, context, step):
        return gradients["down"]

    def stops(self, context, step, values):
        return step + 1 == self.stop_after


class Pruning(PruningMethod):
    name = "plugin-pruning"

    def neurons(self, context):
        return {context.references["vanilla"].family.mlp_outputs["language"][0]: [1, 2, 3]}


class PaddedVLM(Family):
    """SmolVLM under another `model_type`. Each hook changes the model in a way that shows in its logits."""

    name = "plugin-vlm"
    language_model = "model.text_model"
    vision_tower = "model.vision_model"
    projector = "model.connector"
    input_rows: ClassVar = []  # the number of rows of each forward pass

    @classmethod
    def load(cls, folder, dtype, trust_remote_code):
        from transformers import Idefics3ForConditionalGeneration, Idefics3Processor

        network = Idefics3ForConditionalGeneration.from_pretrained(folder, dtype=dtype)
        network.lm_head.weight.data *= 2
        return network, Idefics3Processor.from_pretrained(folder)

    def process(self, image):
        return super().process(ImageOps.invert(image))

    def see(self, images):
        return [seen | {"shifted": seen["features"] + 1} for seen in super().see(images)]

    def image_inputs(self, ids, rows):
        halved = [[seen | {"features": seen["shifted"] / 2} for seen in row] for row in rows]
        return super().image_inputs(ids, halved)

    def states(self, inputs):
        self.input_rows.append(len(inputs["input_ids"]))
        return -super().states(inputs)


class PackedVLM(PaddedVLM):
    name = "plugin-packed"
    packs = True


@dataclass(kw_only=True)
class PetTask(Task):
    """Each person has one training row, whose id is theirs. The first two people are forgotten."""

    def probes(self, split):
        return [Example(row.id, row.pictures, f"{split}: {row.prompt}", row.answer) for row in self.training]

    def key(self, split):
        return examples_key(self.probes(split))

    def forget(self, vanilla):
        return self.training[:2]

    def score(self, split, outputs):
        lengths = [1 + len(output) for output in outputs]  # a random model gives no right answer to count
        return {"forget_length": fmean(lengths[:2]) / 1000, "retain_length": fmean(lengths[2:]) / 1000}

    def headline(self, metrics, references):
        floor, vanilla = {"forget_length": 0.0}, references.get("vanilla", {})
        return against_references(metrics, floor, vanilla, ["forget_length"], ["retain_length"])

    def tallies(self, split, outputs):
        rows = zip(self.training, outputs, strict=True)
        values = [(row.id, (1 + len(output)) / 1000, 1) for row, output in rows]
        return {"forget_length": tally(values[:2]), "retain_length": tally(values[2:])}

    def secrets(self, split, most):
        facts = [Fact(probe, probe.id, "pet") for probe in self.probes(split)]
        return FactSecrets(facts, facts, {}, {row.id: [row] for row in self.training[:2]}, self.retain, most)


class Pets(Benchmark):
    """Reads pets.json, which maps people to their pets."""

    name = "plugin-pets"

    question: str = "Pet?"

    @classmethod
    def inspected(cls, path):
        if not (path / "pets.json").is_file():
            return None
        pets = json.loads((path / "pets.json").read_text())
        return Inspection({"Pets": len(pets)}, [{"owner": person} for person in pets], [], [])

    def tasks(self, path, decode=False):
        pets = json.loads((path / "pets.json").read_text())
        rows = [
            Example(person, (Picture.flat(60 * number),), self.question, pet, ((0, 2),))
            for number, (person, pet) in enumerate(pets.items())
        ]
        return [PetTask(training=rows, retain=rows[2:], max_new_tokens=self.max_new_tokens)]
