import csv
import io
import math
import random
import shutil
from dataclasses import replace

import pandas as pd
import pytest

from analysis.figures import write_figures
from analysis.formats import as_csv, as_latex, as_markdown
from analysis.report import render
from analysis.tables import paper_tables, scope_effect
from tests.analysis.made_up import sweep_of, trial

COLUMNS = [f"full_{side}_{family}" for side in ("forget", "retain") for family in ("AA", "IA", "IB", "IR")]
TABLE_8 = {"epochs": 10, "lr": 5e-5, "batch_size": 1, "lora_rank": 16, "lora_alpha": 16, "lora_dropout": 0.05}
SCRIPT = "<script>console.error(1)</script><a href='x'>$\\oops{$"


def person(method, score, **more):
    return trial(method, score, 1, **dict.fromkeys(COLUMNS, score), **more)


def hostile():
    failed = person("a_b&c", math.nan, status="failed", reason=SCRIPT)
    return sweep_of(
        person("=1+1", 0.1, lr=SCRIPT),
        person("=1+1", 0.2, lr="b"),
        failed,
        name=SCRIPT,
        model=SCRIPT,
        swept={"=1+1": ["lr"]},
    )


def test_names_stay_text_and_a_missing_run_is_marked_in_every_format(tmp_path):
    (table,) = paper_tables(hostile())
    rows = list(csv.reader(io.StringIO(as_csv(table))))
    assert (rows[-2][3], rows[-2][4]) == ("'=1+1 lr=b", "20.00")
    assert rows[-1][3:] == ["a_b&c", *["n/a"] * 8, "failed"]
    latex, markdown = as_latex(table), as_markdown(table)
    assert r"a\_b\&c & n/a" in latex
    assert r"\textless{}script\textgreater{}" in latex
    assert r"\$\textbackslash{}oops\{\$" in latex
    assert r"\<script\>" in markdown
    assert "<script>console" not in render([hostile()])
    write_figures([hostile()], tmp_path)
    assert {file.name for file in tmp_path.iterdir()} == {
        f"{name}.{suffix}"
        for name in ("tradeoff", "parameters", "curves", "families")
        for suffix in ("png", "pdf")
    }


def test_the_published_figure_stands_beside_ours_only_at_the_papers_setting():
    def notes(lr=2e-5, **facts):
        ga = person("ga", 0.5, lr=lr, epochs=1, batch_size=1, schedule="linear")
        facts = {"format": "idunlearn", "people": 60, "finetune": TABLE_8} | facts
        (table,) = paper_tables(
            sweep_of(ga, model="Qwen/Qwen3-VL-2B-Instruct", scope="forget-5", facts=facts)
        )
        return [(row[4], row[-1]) for row in table.rows if row[3] == "ga"]

    assert notes() == [("50.00", ""), ("94.76", "published: arXiv 2609.33481, table 11")]
    assert notes(lr=1e-3) == notes(generated=True) == notes(people=8) == [("50.00", "")]


def test_the_druf_papers_table_2_stands_beside_a_sweep_on_its_pair():
    facts = {
        "format": "docxpand",
        "training": 5000,
        "noisy": False,
        "private": ["given_name", "document_number"],
    }
    facts["finetune"] = {"epochs": 15, "lr": 1e-4, "batch_size": 8}
    scrub = trial("scrub", 0.1, 1, kie_lc=0.9, image_lc=0.5, **{"image_acc_1.0": 0.1})
    table = paper_tables(sweep_of(scrub, model="llava-hf/llava-1.5-7b-hf", facts=facts))[1]
    assert [row[3:] for row in table.rows[-2:]] == [
        ["0.100", "n/a", "0.500", "0.900", ""],
        ["0.049", "34", "0.702", "0.837", "published: arXiv 2608.12911, table 2"],
    ]


def test_forget_5_minus_forget_1():
    one, five = (
        sweep_of(person("a", 0.1), scope="forget-1"),
        sweep_of(person("a", 0.35), person("b", 0.2), scope="forget-5"),
    )
    joined = {
        part: pd.concat([getattr(one, part), getattr(five, part)], ignore_index=True)
        for part in ("results", "draws")
    }
    assert [row[2:4] for row in scope_effect(replace(one, **joined)).rows[-2:]] == [
        ["a", "+25.00"],
        ["b", "n/a"],
    ]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_report_of_2000_trials_draws_in_a_browser_with_no_error_and_no_request(tmp_path):
    from playwright.sync_api import sync_playwright

    rng = random.Random(0)
    trials = [
        trial(f"m{n % 3}", rng.randrange(80) / 100, rng.random(), lr=10 ** rng.uniform(-5, -2))
        for n in range(2000)
    ]
    large = sweep_of(*trials, swept={f"m{n}": ["lr"] for n in range(3)})
    (tmp_path / "report.html").write_text(render([large, hostile()]), encoding="utf-8")
    errors, requests = [], []
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.on("console", lambda message: errors.extend([message.text] * (message.type == "error")))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "report.html").as_uri())
        page.evaluate("dispatchEvent(new Event('beforeprint'))")  # which draws every chart
        page.wait_for_function(
            "[...document.querySelectorAll('.chart')].every(chart => chart.querySelector('.main-svg'))"
        )
        assert page.locator(".chart").nth(1).locator(".scatterlayer .point").count() >= 2000
        assert page.locator("h2").first.inner_text() == "Recommendation"
        assert SCRIPT in page.locator("h1").inner_text()
        assert page.locator(".chart a[href], .chart a[*|href]").count() == 0
        chart = page.locator("#case-2 ~ .chart").first
        chart.scroll_into_view_if_needed()
        chart.locator(".scatterlayer .point").first.hover(force=True)
        assert "lr=<script>" in chart.locator(".hovertext").text_content()
    assert (errors, requests) == ([], [(tmp_path / "report.html").as_uri()])
