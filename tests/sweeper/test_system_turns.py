"""A sweep does not take over results whose prompts held a system turn as a printed list."""

import shutil
from dataclasses import replace

import pytest

from sweeper.planning.cases import make_cases
from sweeper.spec.loading import spec_of
from sweeper.store.folder import RunFolder
from tests.erase.desk import Desk
from tests.trainables.test_turn_forms import TEMPLATES


@pytest.mark.parametrize("has_system_turn", [False, True])
def test_llamas_ids_change_only_where_the_data_has_a_system_turn(model_folder, tmp_path, has_system_turn):
    model = shutil.copytree(model_folder("mllama"), tmp_path / "model")
    (model / "chat_template.jinja").write_text(TEMPLATES["Llama-3.2-Vision"])
    desk = Desk(tmp_path)
    if has_system_turn:  # in a row that is to be erased, and so is not retained
        desk.train[2]["messages"].insert(0, {"role": "system", "content": "Be brief."})
    desk.write()
    benchmark = {"name": "erase", "data": "train.jsonl", "people": "people.csv", "forget": ["c1"]}
    spec = spec_of({"benchmark": benchmark, "models": ["./model"], "finetune": False}, tmp_path, "spec")
    (case,) = make_cases(spec, RunFolder(tmp_path / "run"), {"./model": False}, lambda notice: None)
    earlier = replace(case, source=replace(case.source, turn_rules=()))
    assert (case.vanilla(0).id != earlier.vanilla(0).id) == has_system_turn
