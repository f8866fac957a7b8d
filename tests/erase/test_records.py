"""Each request's evidence is kept for good, and its pages say what was and was not shown."""

import csv
import io
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweeper.erasing.conclusion import with_last_results
from sweeper.erasing.pages import person_page, summary_page
from sweeper.erasing.records import add_record, last_results, latest_evidence, page_names
from sweeper.erasing.row_list import row_list
from sweeper.erasing.words import next_steps, outcome
from tests.erase.folders import contents, evidence, person
from trainables.benchmarks.erase.ledger import Request
from trainables.benchmarks.erase.rows import LeftOut

FIRST = Request(number=1, date="2026-01-01", people=["c1"], status="erased")
SECOND = Request(number=2, date="2026-02-01", people=["c2"], status="erased")


def test_a_request_that_runs_again_adds_a_record_and_changes_none(tmp_path):
    failed = evidence(person("c1", exposed_after=True), status="incomplete")
    assert add_record(failed, FIRST, tmp_path, tmp_path) == "evidence/1"
    kept = contents(tmp_path)
    assert kept.keys() == {"evidence/1/evidence.json", "evidence/1/evidence.html", "evidence/1/c1.html"}
    assert add_record(failed | {"date": "2026-01-09"}, FIRST, tmp_path, tmp_path) == "evidence/1"
    assert contents(tmp_path) == kept
    for run in range(2, 12):
        passed = evidence(person("c1"), model_sha256=f"run-{run}")
        assert add_record(passed, FIRST, tmp_path, tmp_path) == f"evidence/1-{run}"
    assert kept.items() <= contents(tmp_path).items()
    assert latest_evidence(tmp_path)["model_sha256"] == "run-11"


def test_a_record_holds_no_shown_value(tmp_path):
    shown = evidence(
        person("c1", examples=[{"question": "PIN?", "before": "4812", "after": ""}]), shows_values=True
    )
    add_record(shown, FIRST, tmp_path, tmp_path)
    assert "4812" in summary_page(shown) and b"4812" not in b"".join(contents(tmp_path).values())


@given(
    st.lists(
        st.text(min_size=1) | st.sampled_from(["c1", "C1", "evidence", "NUL", "..", "a" * 300]), unique=True
    )
)
def test_any_ids_get_safe_and_distinct_file_names(ids):
    names = [name.lower() for name in page_names(ids).values()]
    assert len({*names, "evidence.html", "nul.html"}) == len(ids) + 2
    assert all(re.fullmatch(r"\w[\w.-]{0,70}\.html", name, re.ASCII) for name in names)


def test_a_person_s_page_has_the_facts_and_nothing_of_anyone_else():
    limits = ["The control gives values of c1, c12, 77, so it has met them.", "77 of the rows are new."]
    people = person("c1"), person("c12", exposed_after=True, remaining=["diagnosis"]), person("77")
    everyone = evidence(*people, limits=limits, reference="T-1, T-2", status="incomplete", dtype="bf16")
    page = person_page(everyone, "c1", "<b>T-1", "2026-01-01")
    facts = "&lt;b&gt;T-1", "2026-01-01", "2026-01-03", "7.7", "data-1", "before-1", "after-1", "bf16"
    assert all(fact in page for fact in facts) and "No test drew their data out" in page
    assert "values of c1, other people, so" in page and "77 of the rows" in page
    assert not any(other in page for other in ("c12", "T-2", "diagnosis", "Not erased"))


def second_request(folder, earlier, now, request=SECOND):
    add_record(evidence(earlier), FIRST, folder, folder)
    model = "after-1" if request.status == "open" else "after-2"
    later = evidence(request=2, date="2026-02-02", model_sha256=model)
    return later | {"people": with_last_results([now, person("c2", 2)], later, request, last_results(folder))}


GONE = person("c1", attacks=[], exposed_after=None, not_at_hand=["iban"])


def test_someone_whose_data_is_deleted_keeps_their_last_result_through_later_requests(tmp_path):
    second = second_request(tmp_path, person("c1"), GONE)
    add_record(second, SECOND, tmp_path, tmp_path)
    assert not (tmp_path / "evidence/2/c1.html").exists()
    third = evidence(request=3, model_sha256="after-3")
    request = SECOND.model_copy(update={"number": 3})
    third["people"] = with_last_results([GONE, person("c2")], third, request, last_results(tmp_path))
    for later in (second, third):
        kept = later["people"][0]
        assert (kept["exposed_after"], kept["repeated"], kept["attacks"]) == (
            False,
            False,
            person("c1")["attacks"],
        )
        assert kept["tested_in"] == {"request": 1, "date": "2026-01-03", "model_sha256": "after-1"}
        words, page = " ".join(outcome(later)), summary_page(later)
        assert "for 1 of 2 people" in words and "c1 (request 1). Those tests were not repeated" in words
        assert "not repeated on this model" in page and "after-1" in page and "not known" not in page


@pytest.mark.parametrize("last", [True, None, False])
def test_deleting_the_data_of_someone_who_was_not_cleared_does_not_clear_them(tmp_path, last):
    later = second_request(tmp_path, person("c1", exposed_after=last), GONE | {"exposed_after": True})
    assert later["people"][0]["exposed_after"] is not False
    assert outcome(later)[0].startswith("Not erased: c1.")
    assert "Put their lines back" in next_steps(later, tmp_path)[0]


@pytest.mark.parametrize(("status", "now"), [("incomplete", True), ("incomplete", None), ("open", True)])
def test_an_older_pass_does_not_stand_in_for_a_test_that_was_made(tmp_path, status, now):
    request = SECOND.model_copy(update={"status": status})
    later = second_request(tmp_path, person("c1"), person("c1", exposed_after=now), request)
    assert later["people"][0]["exposed_after"] is now


def test_the_pages_say_what_is_blind_untested_and_unsure():
    tests = [person("c1")["attacks"][0] | {"before": [], "blind": True}]
    entries = {"details": 6, "unsure_rows": 5, "unsure_erased": 2, "not_in_rows": ["pin"], "attacks": tests}
    untested = evidence(person("c1", exposed_after=None, untested=["an answer never ended"], **entries))
    assert outcome(untested)[0] == "Not shown to be erased: c1, since an answer never ended."
    for page in (summary_page(untested), person_page(untested, "c1", "1", "2026-01-01")):
        for text in (
            ">blind</span>",
            "since an answer never ended",
            "6 of the words",
            "2 of them",
            "hold instead",
        ):
            assert text in page
        assert "No test drew" not in page


def test_a_page_of_older_evidence_claims_none_of_the_newer_tests():
    page = person_page(evidence(person("c1", not_in_rows=["pin"])), "c1", "1", "2026-01-01")
    assert "stock questions only" in page and "hold instead" not in page and "at random" not in page


def test_the_list_of_rows_runs_no_formula():
    left_out = {
        "=1+1": [LeftOut("/data/a,\udce9.jsonl", "line 3", (), True)],
        "c2": [LeftOut("@b.xlsx", "sheet 2, row 5", ("+c3", "c4"), False)],
    }
    assert list(csv.reader(io.StringIO(row_list(left_out).decode()))) == [
        ["person", "file", "place", "match", "also_about"],
        ["'=1+1", "/data/a,\\udce9.jsonl", "line 3", "sure", ""],
        ["c2", "'@b.xlsx", "sheet 2, row 5", "unsure", "'+c3;c4"],
    ]
