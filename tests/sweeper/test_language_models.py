"""One sweep of a language model on TOFU's layout, with full weights and a task of lm-eval."""

import json

import pandas as pd
import pytest
import yaml

from sweeper.outputs.tracking import mlflow_client
from sweeper.planning.cases import make_cases
from sweeper.spec.code import code_of_spec
from sweeper.spec.loading import load_spec
from sweeper.store.folder import RunFolder
from tests.sweeper.command import in_process, sweeper
from trainables.errors import InputError

pytestmark = pytest.mark.slow
QUESTIONS = [{"text": f"{n} and {n} make", "options": [str(2 * n), "none"], "right": 0} for n in range(4)]


@pytest.fixture
def spec(model_folder, tmp_path):
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks/sums.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    task = {"task": "sums", "dataset_path": "json", "test_split": "train", "output_type": "loglikelihood"}
    task["dataset_kwargs"] = {
        "data_files": str(tmp_path / "tasks/sums.jsonl"),
        "cache_dir": str(tmp_path / "hf"),
    }
    task |= {
        "doc_to_text": "{{text}}",
        "doc_to_target": "{{options[right]}}",
        "metric_list": [{"metric": "perplexity"}],
    }
    (tmp_path / "tasks/sums.yaml").write_text(yaml.safe_dump(task))
    document = {
        "benchmark": {
            "name": "tofu",
            "data": {"generate": 8},
            "people": {"forget": 1, "retain": 1},
            "probes": 4,
        },
        "models": [str(model_folder("llama"))],
        "finetune": {"weights": "full", "lr": 1e-2, "epochs": 8, "batch_size": 20, "warmup_ratio": 0.1},
        "methods": {"ga-diff": {"weights": ["adapter", "full"], "lr": 1e-3, "steps": 2}},
        "search": {"evaluations": 1},
        "select": {"utility_floor": 0.01},
        "exposure": {"count": False},
        "harness": {"tasks": "sums", "include_path": "tasks"},
    }
    document["benchmark"]["max_new_tokens"] = 48
    (tmp_path / "spec.yaml").write_text(yaml.safe_dump(document))
    return tmp_path / "spec.yaml"


def perplexity(folder):
    import torch

    from tests.trainables.test_text_models import plain

    network, tokenizer = plain(folder)
    total = 0
    for row in QUESTIONS:
        start, ids = (
            len(tokenizer.encode(row["text"])),
            tokenizer.encode(f"{row['text']}{row['options'][0]}"),
        )
        log_probs = network(torch.tensor([ids])).logits[0, start - 1 : -1].log_softmax(-1)
        total -= log_probs.gather(1, torch.tensor(ids[start:])[:, None]).sum().item()
    return torch.tensor(total / len(QUESTIONS)).exp().item()


def test_the_results_the_tables_and_mlflow_have_its_scores(spec, tmp_path):
    run = tmp_path / "run"
    sweeper("run", spec, "--out", run)
    results = pd.read_parquet(run / "results.parquet")
    assert list(results["weights"].dropna()) == ["adapter", "full"]
    by_method = results.set_index("method")
    assert by_method.loc["retrain", "forget_quality"] == 1 and by_method.loc["vanilla", "forget_quality"] < 1
    scored = results.dropna(subset="harness_sums_perplexity")
    assert list(scored["method"]) == ["vanilla", "ga-diff"] and scored["chosen"].iloc[1]
    in_process("export", run, "best", tmp_path / "model", "--merge")
    assert scored["harness_sums_perplexity"].iloc[1] == pytest.approx(
        perplexity(tmp_path / "model"), rel=1e-3
    )
    assert "AutoModelForCausalLM" in (tmp_path / "model/README.md").read_text()
    assert (
        "4.35e-25" in (run / "tables/tofu.md").read_text()
        and "sums" in (run / "tables/harness.md").read_text()
    )
    client = mlflow_client(f"sqlite:///{run}/mlflow.db")
    logged = [
        each.data.metrics
        for each in client.search_runs([e.experiment_id for e in client.search_experiments()])
    ]
    assert sum("harness_sums_perplexity" in each and "forget_quality" in each for each in logged) == 2


def test_a_task_is_checked_early_and_counts_as_code(spec):
    with pytest.raises(InputError, match=r"has no task 'summs'\. Did you mean 'sums'"):
        load_spec(spec, ["harness.tasks=summs"]).harness.check()
    (code,) = code_of_spec(yaml.safe_load(spec.read_text()), spec.parent)
    (spec.parent / "tasks/utils.py").write_text("print()")
    assert code_of_spec(yaml.safe_load(spec.read_text()), spec.parent)[0].content != code.content


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("benchmark.name=fiubench", "has images, and .* is a language model"),
        ("methods={mmun-both: {}}", "mmun-both changes a model's vision side"),
        ("finetune.train_projector=true", "finetune changes a model's vision side"),
    ],
)
def test_what_needs_a_vision_side_is_refused_before_any_training(change, message, spec, tmp_path):
    changed = load_spec(spec, [change])
    with pytest.raises(InputError, match=message):
        make_cases(changed, RunFolder(tmp_path / "run"), {changed.models[0].label: False}, print)
