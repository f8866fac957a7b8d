"""Runs only where the extra `lmms-eval` is installed, whose many packages `make install` leaves out."""

import json

import pytest
import yaml

from tests.plain import Plain
from trainables.data.pictures import Picture
from trainables.example import Example
from trainables.harness import HarnessSettings
from trainables.harness.scoring import harness_scores

pytestmark = pytest.mark.slow
UTILS = "from PIL import Image\ndef images(row): return [Image.open(row['file'])]\n"


def test_a_local_task_gets_the_answers_of_plain_transformers(llava, model_folder, tmp_path):
    pytest.importorskip("lmms_eval")
    plain, rows = Plain(model_folder()), []
    for number in range(4):
        file = tmp_path / f"{number}.png"
        Picture.generated(number).load().save(file)
        said = plain.generate(Example("", (Picture.of_file(file),), "What?"), 4, llava.chat.stops)
        rows.append({"file": str(file), "said": said if number else "other"})
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "utils.py").write_text(UTILS)
    task = {"task": "says", "dataset_path": "json", "test_split": "train", "output_type": "generate_until"}
    task |= {"doc_to_text": "What?", "doc_to_target": "said", "metric_list": [{"metric": "exact_match"}]}
    task |= {
        "dataset_kwargs": {"data_files": str(tmp_path / "rows.jsonl")},
        "generation_kwargs": {"max_new_tokens": 4},
    }
    (tmp_path / "says.yaml").write_text(yaml.safe_dump(task) + "doc_to_visual: !function utils.images\n")
    settings = HarnessSettings(library="lmms-eval", tasks="says", include_path=str(tmp_path))
    assert harness_scores(llava, settings) == {"harness_says_exact_match": 0.75}
