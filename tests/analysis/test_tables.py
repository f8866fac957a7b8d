import csv
import io
from dataclasses import replace

import pandas as pd

from analysis.formats import as_csv, as_latex, as_markdown
from analysis.tables import paper_tables, scope_effect
from tests.analysis.made_up import sweep_of, trial

COLUMNS = [f"full_{side}_{family}" for side in ("forget", "retain") for family in ("AA", "IA", "IB", "IR")]
TABLE_8 = {"epochs": 10, "lr": 5e-5, "batch_size": 1, "lora_rank": 16, "lora_alpha": 16, "lora_dropout": 0.05}
PAIR = ["given_name", "document_number"]


def person(method, score, **more):
    return trial(method, score, 1, **dict.fromkeys(COLUMNS, score), **more)


def card(method, leak, kinds=("image", "faces"), **more):
    scores = {"acc_1.0": leak, "lc": 0.5, "count": 200, "unique_identities": 4}
    columns = {f"{kind}_{name}": value for kind in kinds for name, value in scores.items()}
    return trial(method, leak, 1, kie_lc=0.9, kie_exact=0.7, **columns, **more)


def at_the_druf_papers_setting(*trials, private=PAIR, **facts):
    facts |= {"format": "docxpand", "training": 5000, "noisy": False, "private": private}
    facts["finetune"] = {"epochs": 15, "lr": 1e-4, "batch_size": 8}
    return tables_of(sweep_of(*trials, model="llava-hf/llava-1.5-7b-hf", facts=facts))


def tables_of(sweep):
    return {table.name: table for table in paper_tables(sweep)}


def test_several_seeds_give_a_mean_with_its_deviation_in_every_format():
    seeds = [person("ga", score, setting="ga", seed=seed) for seed, score in enumerate([0.1, 0.2, 0.6])]
    (table,) = paper_tables(sweep_of(*seeds, person("npo", 0.5)))
    ga, npo = table.rows[-2:]
    assert (ga[4], ga[-2], npo[4], npo[-2]) == ("30.00 ± 26.46", "3", "50.00", "1")
    assert "standard deviation" in as_markdown(table)
    assert r"30.00 $\pm$ 26.46" in as_latex(table)
    *_, ga, npo = csv.DictReader(io.StringIO(as_csv(table)))
    assert (ga["Forget AA"], ga["Forget AA SD"], ga["Seeds"]) == ("30.00", "26.46", "3")
    assert (npo["Forget AA"], npo["Forget AA SD"]) == ("50.00", "")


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


def test_the_druf_papers_table_2_stands_beside_a_sweep_on_its_pair_and_on_faces():
    table = at_the_druf_papers_setting(card("scrub", 0.1))["unlearning"]
    assert [row[3:] for row in table.rows[-2:]] == [
        ["0.100", "4", "0.500", "0.900", "1", ""],
        ["0.049", "34", "0.702", "0.837", "", "published: arXiv 2608.12911, table 2"],
    ]
    pooled = at_the_druf_papers_setting(card("scrub", 0.1, ("image", "faces", "photos")))["unlearning"]
    assert pooled.rows[-1][3:7] == ["n/a", "n/a", "n/a", "0.837"]


def test_its_table_5_stands_beside_an_ablation():
    druf = {"gamma": 3, "probe_size": 100, "probe_interval": 500, "retain_branch": True}
    trials = [card("druf", 0.1, forget_set=kind, **druf) for kind in ("dynamic", "static")]
    rows = at_the_druf_papers_setting(*trials)["unlearning"].rows
    assert [(row[3], row[6], row[-1][29:36]) for row in rows if row[2] == "druf"] == [
        ("0.100", "0.900", ""),
        ("0.001", "0.808", "table 2"),
        ("0.000", "0.996", "table 5"),
        ("0.100", "0.900", ""),
        ("0.006", "0.996", "table 5"),
    ]


def test_its_table_1_stands_beside_faces_alone_and_its_photos_not_beside_shapes():
    vanilla = card("vanilla", 0.8, ("image", "faces", "photos"), faces_shared_identities=3)
    private = [*PAIR, "family_name"]
    tables = at_the_druf_papers_setting(vanilla, private=private, generated_photos=True)
    assert [(row[2], row[5], row[-1][29:]) for row in tables["leakage"].rows] == [
        ("faces", "0.800", ""),
        ("faces", "0.835", "table 1"),
        ("faces", "0.825", "table 3"),
        ("generated shapes", "0.800", ""),
    ]
    assert tables["triggers"].rows[0][2:7] == ["faces", "200", "160", "4", "3"]
    assert tables["extraction"].rows[1][2:4] == ["vanilla", "0.700"]
    real = at_the_druf_papers_setting(vanilla, private=private)["leakage"].rows[-1]
    assert (real[2], real[5]) == ("photos", "0.955")


def test_the_finer_analyses_say_what_each_share_is_of():
    def knowing(method, share):
        names = ("direct_identity_residual", "paths_disagree", "attribute_id_number")
        columns = {f"full_forget_{name}": share for name in names}
        return person(method, share, **columns, **{f"{name}_count": 20 for name in columns})

    tables = tables_of(sweep_of(knowing("vanilla", 1), knowing("mmun-lang", 0.25)))
    for name, heading in {
        "residuals": "IA direct",
        "paths": "Paths disagree",
        "attributes": "id number",
    }.items():
        assert tables[name].header[4:-2] == [heading]
        assert [row[3:5] for row in tables[name].rows[-2:]] == [["mmun-lang", "25.00"], ["out of", "20"]]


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


def test_the_mean_over_backbones_leaves_out_a_setting_whose_answers_are_empty():
    rows = []
    for model, lang, vis in (("small", 0.2, 0.5), ("large", 0.4, 0.9)):
        rows += [
            person(name, score, model=model)
            for name, score in (("vanilla", 1), ("base", 0), ("mmun-lang", lang))
        ]
        rows.append(
            person("mmun-vis", vis, model=model) | ({"leak": float("nan")} if model == "large" else {})
        )
    means = {
        row[3]: (row[1], row[4], row[-1])
        for row in tables_of(sweep_of(*rows))["idunlearn"].rows
        if "mean" in row[1]
    }
    assert means["mmun-lang"] == ("mean over 2 models", "30.00", "2 valid settings")
    assert means["all of MMUN"] == ("mean over 2 models", "36.67", "3 valid settings")
