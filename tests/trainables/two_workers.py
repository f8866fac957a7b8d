"""One of the two ranks of the `two_ranks` fixture. They get rows with no, one and two images unevenly."""

import gc
import pickle
import sys
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist

from sweeper.store.checkpoints import Checkpoints, Snapshot
from sweeper.store.trial_folder import Record, TrialFolder
from tests.trainables.training import (
    FULL_WEIGHTS,
    HALF,
    LAYOUTS,
    ON_DOCUMENTS_ALONE,
    STEPS,
    leaking,
    short,
    trained,
)
from trainables.distributed.startup import start_deepspeed
from trainables.distributed.strategy import Strategy
from trainables.models import zero3
from trainables.models.checks.choice import Choice
from trainables.models.families.modes import RunMode
from trainables.models.memory import BatchTooLargeError
from trainables.models.model import Model
from trainables.models.source import Source
from trainables.training.loop import train
from trainables.training.serialization import dumps, loads
from trainables.training.sharded import ShardedEngine
from trainables.training.trial import TrialRunner

folder, rank = Path(sys.argv[1]), int(sys.argv[2])
torch.set_num_threads(1)
store, patience = dist.FileStore(str(folder / "store"), 2), timedelta(minutes=3)
dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=patience)
documents, people, checkpoints = pickle.loads((folder / "given").read_bytes())
start_deepspeed(torch.device("cpu"))
gc.freeze()  # DeepSpeed runs the collector for each engine


def load(family, strategy, dtype="fp32"):
    source = Source(family, family, checkpoints[family], dtype)
    return Model.load(source, folder / f"features{strategy.zero_stage}", "cpu", strategy)


def task_for(name):
    return documents if name in ON_DOCUMENTS_ALONE else people


def updates():
    found = {}
    for stage in (0, 2, 3):
        model = load("llava", Strategy(stage))
        shared = folder / f"measures-{stage == 3}"  # ZeRO-3 takes its measurements in lockstep
        for name, stop in STEPS.items():
            options = {"stop": stop, "shared": shared, "zero_stage": stage}
            found[name, stage] = trained(model, short(name), task_for(name), **options)
    return found


def with_restart(name, changes, **options):
    """Return the update, and the weights after a restart from the checkpoint of the first step."""
    model, states = load("llava", Strategy(**options)), []
    run = partial(
        trained, model, short(name, **changes), task_for(name), shared=folder / "measures", **options
    )
    update = run(stop=STEPS[name], on_step=lambda progress: states.append(dumps(progress.state())))
    return update, run(loads(states[0]), stop=STEPS[name] - 1)[0]


def layouts():
    return [with_restart(name, {"lora_rank": 3}, **options) for name, options in LAYOUTS]


def dropout():
    return [with_restart("ga-diff", {"lora_dropout": 0.2}) for _ in range(2)]


def full_weights():
    return [with_restart(name, {"weights": "full"}, **options) for name, options in FULL_WEIGHTS]


def sharded_state():
    """Return how many numbers this rank holds of each kind, and what the saved deltas give once they are loaded."""
    model, held = load("llava", Strategy(3)), {}
    context, take = leaking(people, model), ShardedEngine.take_gradient

    def count_gradient(engine):
        held["whole gradients"] = sum(
            w.grad.numel() for w in model.network.parameters() if w.grad is not None
        )
        held["gradient"] = len(gradient := take(engine))
        return gradient

    with patch.object(ShardedEngine, "take_gradient", count_gradient):
        for progress in train(model, short("mmun-lang", weights="full"), context, Strategy(3)):
            moments = progress.state()["engine"]["moments"].values()
    deltas = model.adapters.trained.weights
    held["weights"] = sum(delta.ds_tensor.numel() + delta.numel() for delta in deltas)
    held["moments"] = sum(each["exp_avg"].numel() for each in moments)
    held["masks"] = sum(mask.numel() for mask in context.masks.values())
    model.adapters.collect()
    if rank == 0:
        model.adapters.save(folder / "deltas", "small")
    dist.barrier()
    model.adapters.use([folder / "deltas"])
    with torch.no_grad():
        return held, model.log_probs(people.forget_records)


def in_bf16():
    return trained(
        load("llava", Strategy(3), "bf16"), short("ga-diff", weights="full"), people, zero_stage=3
    )[0]


def family_under_zero_3(family):
    strategy, rows = Strategy(3, offload=True), people.forget_records
    model = load(family, strategy)
    found = {"partition": sum(weight.ds_tensor.numel() for weight in model.network.parameters())}
    found["way"] = int(model.way)
    options = {"shared": folder / f"measures-{family}", "zero_stage": 3, "offload": True}
    found["vision"] = trained(model, short("mmun-vis"), people, stop=STEPS["mmun-vis"], **options)
    found["update"] = trained(model, short("mmun-both"), people, stop=STEPS["mmun-both"], **options)
    if rank == 0:
        model.adapters.save(folder / family, "small")
    with torch.no_grad():
        found["log_probs"] = model.log_probs(rows)
    found["gathered"] = sum(weight.numel() for weight in model.network.get_output_embeddings().parameters())
    runner, head = TrialRunner(model, people), model.network.get_output_embeddings().weight
    for name, share in (("unsharded", 1.0), ("synced", 0.0)):
        with (
            patch.object(zero3, "_MAX_WEIGHT_SHARE", share),
            patch.object(head, "all_gather_coalesced", wraps=head.all_gather_coalesced) as gathers,
        ):
            found[name] = [runner.answer_for_method(rows[:count]) for count in (1, 5)], gathers.call_count
    return found


def one_row_at_a_time():
    """The slowest general way, in which a rank with fewer rows has to make up the passes."""
    with patch("trainables.models.model.choose", return_value=Choice(RunMode.ALONE)):
        model = load("llava_onevision", Strategy(3))
    return trained(model, short("kl-min"), people, stop=2, zero_stage=3)


def half_precision():
    return {
        (name, dtype): trained(load("llava", Strategy(3), dtype), short(name), task_for(name), zero_stage=3)
        for name, dtype in HALF
    }


def shared_measures():
    """Only the first rank finds the measure stored, as where ranks share no disk."""
    model = load("llava", Strategy(3))
    first = leaking(people, model, folder / "first rank" if rank == 0 else None).references["vanilla"]
    return [list(first.nll(people.retain).values()) for _ in range(2)]


def checkpoint_parts():
    """Return what a checkpoint sends between the ranks, its files, and whether it counts with a part lost."""
    model, sent, gather = load("llava", Strategy(2)), [], dist.all_gather_object
    trial, states = TrialFolder(folder / "trial"), []
    store, record = Checkpoints(trial), Record(method="ga", params={}, seed=0, started=0)

    def save_and_read(progress):
        with patch.object(
            dist, "all_gather_object", lambda into, value: gather(into, value) or sent.append(value)
        ):
            store.save(Snapshot((), record, progress.state()))
            states.append(store.latest(()).state)

    run = partial(trained, model, short("ga-diff"), people, zero_stage=2)
    unbroken = run(on_step=save_and_read)[0]
    found = {
        "same": torch.equal(run(states[0])[0], unbroken),
        "sent": max(len(pickle.dumps(each)) for each in sent),
    }
    found["files"] = sorted(file.name for file in trial.checkpoints.iterdir())
    dist.barrier()
    if rank == 1:
        (trial.checkpoints / "state-of-rank-1").unlink()
    return found | {"without a part": store.latest(())}


def out_of_memory():
    """The rows that the error names. Both ranks fail here, since nothing would end the other one."""
    model = load("llava", Strategy(3))
    with patch.object(model, "predictions", side_effect=torch.OutOfMemoryError):
        try:
            trained(model, short("ga", batch_size=6), people, zero_stage=3)
        except BatchTooLargeError as error:
            return error.rows


results = {family: family_under_zero_3(family) for family in checkpoints}
results["alone"] = one_row_at_a_time()
for part in (
    updates,
    layouts,
    dropout,
    full_weights,
    sharded_state,
    in_bf16,
    half_precision,
    shared_measures,
    checkpoint_parts,
    out_of_memory,
):
    results[part.__name__] = part()
torch.save(results, folder / f"{rank}.pt")
dist.destroy_process_group()
