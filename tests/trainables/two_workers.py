"""One of the two ranks of `test_two_workers_give_the_update_of_one`."""

import pickle
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from tests.trainables.training import SHORT, short, trained
from trainables.models.model import Model
from trainables.models.source import Source
from trainables.trial import Bench

model_folder, folder, rank = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
torch.set_num_threads(1)
dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store"), 2), rank=rank, world_size=2)
model, task = Model.load(Source("llava", "llava", model_folder)), pickle.loads((folder / "task").read_bytes())
answers = [Bench(model, task).answer(task.probes("test")[:count]) for count in (1, 5)]
updates = {
    (name, stage): trained(model, short(name), task, zero_stage=stage) for name in SHORT for stage in (0, 2)
}
torch.save((updates, answers), folder / f"{rank}.pt")
dist.destroy_process_group()
