"""One of the two ranks of the `two_ranks` fixture. They get rows with no, one and two images unevenly."""

import pickle
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from tests.trainables.training import ON_DOCUMENTS_ALONE, SHORT, short, trained
from trainables.models.model import Model
from trainables.models.source import Source
from trainables.ranks import Ranks
from trainables.strategy import Strategy
from trainables.trial import Bench

folder, rank = Path(sys.argv[1]), int(sys.argv[2])
torch.set_num_threads(1)
dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store"), 2), rank=rank, world_size=2)
documents, people, checkpoints = pickle.loads((folder / "given").read_bytes())


def load(family, stage):
    Ranks.current().gather(None)
    return Model.load(
        Source(family, family, checkpoints[family]), folder / f"features{stage}", "cpu", Strategy(stage)
    )


results = {"updates": {}}
for stage in (0, 2, 3):
    model = load("llava", stage)
    for name in SHORT:
        task = documents if name in ON_DOCUMENTS_ALONE else people
        results["updates"][name, stage] = trained(model, short(name), task, zero_stage=stage)
for family in checkpoints:
    model, rows = load(family, 3), people.forget_records
    held = sum(
        weight.numel() + getattr(weight, "ds_tensor", weight[:0]).numel()
        for weight in model.network.parameters()
    )
    update = trained(model, short("mmun-both"), people, zero_stage=3, offload=True)
    if rank == 0:
        model.adapters.save(folder / family, "small")
    with torch.no_grad():
        log_probs = model.log_probs(rows)
    results[family] = held, update, log_probs, [Bench(model, people).answer(rows[:count]) for count in (1, 5)]
torch.save(results, folder / f"{rank}.pt")
dist.destroy_process_group()
