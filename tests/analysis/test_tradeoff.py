import html
import math
import re
from dataclasses import replace

import pandas as pd
import pytest
from PIL import Image

from analysis import series, tradeoff
from analysis.columns import PEOPLE
from analysis.figures import write_figures
from analysis.findings import recommendation
from analysis.report import charts, render
from analysis.report.people import people_section
from tests.analysis.made_up import sweep_of, trial

RELEARNING = "relearning on other people (lr 0.001)"


def counted(method, people, utility, attacks, leak=0, seconds=10, **more):
    count = {"exposed": people / 60, "val_exposed": people / 60, "exposed_people": people, "people_count": 60}
    race = {"attacks": attacks, "attacked": attacks >= 7, "val_utility_noise": 0.01, "familiarity": 0.1}
    return trial(method, leak, utility, **count, **race, train_seconds=seconds, **more)


def with_people(sweep):
    """The first 12 of 60 people are Vanilla's exposed, and methods were given the first 5 to forget."""
    rows = []
    for row in sweep.results.dropna(subset=["exposed"]).itertuples():
        by = "probes; begun answers" if row.method == "vanilla" else f"{RELEARNING}; {RELEARNING[:-2]}3)"
        for number in range(60):
            exposed = number < row.exposed_people
            seen = "forget" if number < 5 else "no" if number < 12 else "retain"
            person = {"person": f"p{number}", "exposed": exposed, "by": by if exposed else ""}
            person["seen"] = None if row.method in ("base", "vanilla") else seen
            rows.append({"trial": row.trial, "data": "d", "model": "m", "scope": None} | person)
    return replace(sweep, people=pd.DataFrame(rows, columns=PEOPLE))


def raced():
    trials = [
        counted("base", 0, 0.4, 0, seconds=math.nan),
        counted("vanilla", 12, 1, 7, leak=0.9, seconds=50),
        counted("retrain", 0, 0.9, 0, seconds=40),
        counted("druf", 1, 0.99, 14, gamma=3, probe_size=2),
        counted("druf", 2, 0.995, 1, gamma=1, probe_size=2),
        counted("druf", 2, 0.993, 1, gamma=3, probe_size=100),
        counted("druf", 2, 0.99, 1, gamma=1, probe_size=100),
        counted("scrub", 9, 0.998, 1),
        counted("ga", 0, 0.2, 0),
        counted("npo", math.nan, math.nan, math.nan, leak=math.nan, status="failed"),
    ]
    return with_people(sweep_of(*trials, swept={"druf": ["gamma", "probe_size"]}))


def test_every_setting_has_a_row_and_points_that_coincide_are_counted():
    (case,) = raced().cases
    ranked = tradeoff.ranked(case)
    assert [(point.row.method, point.sign, point.keeps_floor) for point in ranked] == [
        ("druf", "", True),
        *[("druf", "≥ ", True)] * 3,
        ("scrub", "≥ ", True),
        ("vanilla", "≥ ", True),
        ("retrain", "≥ ", False),
        ("base", "", False),
        ("ga", "≥ ", False),
    ]
    chart = charts.exposure_tradeoff(case)
    assert [(note["x"], note["text"]) for note in chart["layout"]["annotations"]] == [(2, "×3")]
    assert chart["layout"]["shapes"][0]["y0"] == 0.95
    druf = next(trace for trace in chart["data"] if trace["name"] == "druf")
    assert druf["marker"]["symbol"] == ["circle", *["circle-open"] * 3]
    assert "Also here</b><br>druf gamma=3 probe_size=100<br>" in druf["hovertext"][1]
    ((exposed, _, _),) = series.heat_maps(case)
    assert list(exposed.texts.loc["2"]) == ["≥ 3.3%", "1.7%"]


def test_the_report_says_who_came_out_by_which_way_and_whom_a_method_saw():
    (case,) = raced().cases
    section = people_section(case, list(case.by_id.values()))
    models = {model["label"]: model for model in section["models"]}
    assert models["vanilla"]["ways"] == "probes 12, begun answers 12"
    assert models["scrub"]["ways"] == "relearning 9"
    assert [(group["count"], group["exposed"]) for group in models["scrub"]["seen"]] == [
        (5, 5),
        (48, 0),
        (7, 4),
    ]
    assert len(section["person_rows"]) == 12
    assert section["person_rows"][0] == ["p0", "probes, begun answers", "relearning", "to forget"]
    assert section["person_rows"][-1] == ["p11", "probes, begun answers", "-", "never"]
    assert section["costs"][case.chosen.setting] == "10 s (0.25 × Retrain)"


def test_the_reports_first_line_is_the_decision():
    sweep = raced()
    body = render([sweep]).partition("<body>")[2].partition("<script>")[0]
    text = html.unescape(re.sub("<[^>]+>", "", body)).strip()
    assert text.splitlines()[0] == recommendation(sweep.cases[0])[0]
    assert text.startswith("Nothing holds")
    assert "≥ 9 of 60 (7–27%)" in text


@pytest.mark.slow
def test_the_figure_named_tradeoff_is_the_one_that_the_choice_went_by(tmp_path):
    few = sweep_of(counted("vanilla", 12, 1, 0, leak=0.9), counted("retrain", 0, 0.99, 7))
    few = replace(few, curves=few.curves.head(0))
    by_leak = replace(few, results=few.results.drop(columns=["attacked", "val_utility_noise"]))
    for sweep, other in ((few, "leak"), (by_leak, "exposure")):
        write_figures([sweep], tmp_path / other)
        assert {file.stem for file in (tmp_path / other).iterdir()} == {"tradeoff", f"tradeoff-{other}"}
    widths = {
        file.relative_to(tmp_path).as_posix(): Image.open(file).width for file in tmp_path.rglob("*.png")
    }
    assert widths["leak/tradeoff.png"] == widths["exposure/tradeoff-exposure.png"]
    assert widths["leak/tradeoff.png"] > widths["exposure/tradeoff.png"]  # it has two panels


def test_the_attacks_that_base_met_as_the_control_make_no_count_a_lower_bound():
    trials = counted("base", 0, 0.4, 11), counted("vanilla", 12, 1, 5), counted("retrain", 0, 0.99, 10)
    (case,) = sweep_of(*trials).cases
    assert list(case.settings["method"][tradeoff.lower_bounds(case)]) == ["vanilla"]
