"""A report replaces what Sweeper wrote, and nothing else."""

import pytest

from sweeper.outputs.report_files import place_report
from sweeper.store import storage
from sweeper.store.folder import RunFolder
from tests.sweeper.command import in_process
from tests.sweeper.servers import flaky_bucket


def contents(folder):
    return {name: (folder / name).read_bytes() for name in storage.sizes(folder) if name[0] != "."}


@pytest.fixture(params=["disk", pytest.param("bucket", marks=pytest.mark.slow)])
def target(request, tmp_path, monkeypatch):
    if request.param == "disk":
        yield tmp_path / "out"
    else:
        with flaky_bucket(monkeypatch) as bucket:
            yield RunFolder.at(bucket.address("out")).path


@pytest.fixture
def place(tmp_path_factory):
    def place(target, files):
        staging = tmp_path_factory.mktemp("staging")
        for name, data in files.items():
            storage.write(staging / name, data)
        return place_report(staging, target)

    return place


def test_a_second_report_removes_only_its_own_files_and_keeps_an_edited_one(target, place):
    first = ["report.html", "figures/curves.png", "figures/fronts.png", "tables/a.tex", "tables/b.tex"]
    assert place(target, dict.fromkeys(first, b"first")) == []
    added = dict.fromkeys(["figures/mine.png", "figures/old/curves.png", "tables/1-leakage.md"], b"mine")
    edited = dict.fromkeys(["tables/a.tex", "tables/b.tex"], b"edited")
    for name, data in (added | edited | {"figures/links.png": b"drawn", "report.html": b"sec"}).items():
        storage.write(target / name, data)
    second = dict.fromkeys(
        ["report.html", "figures/curves.png", "figures/links.png", "tables/a.tex"], b"second"
    )
    notices = place(target, second)
    kept = {"figures/links.kept-1.png": b"drawn", "tables/a.kept-1.tex": b"edited"}
    assert contents(target) == second | added | kept | {"tables/b.tex": b"edited"}
    assert all(name in notice for name, notice in zip(kept, notices, strict=True))
    assert place(target, second) == []


def test_without_a_ledger_every_file_that_differs_counts_as_the_users(place, tmp_path):
    folder = tmp_path / "out"
    place(folder, {"report.html": b"old", "figures/same.png": b"same", "figures/gone.png": b"old"})
    (folder / ".report-files.json").write_text('[["figures/')  # cut off, which counts as absent
    assert len(place(folder, {"report.html": b"new", "figures/same.png": b"same"})) == 1
    kept = {"report.kept-1.html": b"old", "figures/gone.png": b"old"}
    assert contents(folder) == {"report.html": b"new", "figures/same.png": b"same"} | kept


@pytest.mark.parametrize("name", ["report.html", "figures/mine.png", "tables/mine.csv"])
def test_a_folder_with_someone_elses_report_is_refused(finished, name):
    storage.write(finished / "paper" / name, "mine")
    assert "of its own" in in_process("report", "runs/cards", "--out", "paper", code=2).err
    assert contents(finished / "paper") == {name: b"mine"}


@pytest.mark.slow
def test_a_run_keeps_the_users_files_and_does_not_upload_them(finished):
    folder = finished / "runs/cards"
    released = [file.read_bytes() for file in folder.glob("tables/*")]
    mine = [folder / "figures/mine.png", folder / "tables/mine.csv"]
    for file in mine:
        file.write_text("mine")
    in_process("run", "cards.yaml")
    assert [file.read_text() for file in mine] == ["mine", "mine"]
    uploaded = {file.name for file in folder.glob("mlflow-artifacts/**/*")}
    assert uploaded >= {"tradeoff.png", "leakage.csv", "report.html"}
    assert uploaded.isdisjoint(["mine.png", "mine.csv"])
    # That release did not list its files, so those that differ now are kept once.
    kept = list(folder.rglob("*.kept-*"))
    assert kept and all(file.read_bytes() in released for file in kept)
    in_process("report", folder)
    assert set(folder.rglob("*.kept-*")) == set(kept)
