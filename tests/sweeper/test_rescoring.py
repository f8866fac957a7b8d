"""Scores that an earlier release took by other rules are taken again, from the stored answers."""

from sweeper.store.trial_folder import TrialFolder
from trainables.benchmarks.docprivacy import DocPrivacy


def test_stored_answers_are_scored_again_under_new_rules(cards, tmp_path, monkeypatch):
    task, folder = DocPrivacy(data="x").tasks(cards)[0], TrialFolder(tmp_path)
    person = task.identities[0]
    zone = f"P<UTO{person['family_name']}<<{person['given_name']}<<<<<<".upper()
    outputs = [zone] * len(task.probes("test"))
    missed = task.score("test", outputs) | {"image_acc_normalised": 0.0}
    monkeypatch.setattr(type(task), "scoring_version", 1)
    folder.save_answers(task, "test", outputs, missed, cut_off=3)
    assert folder.metrics(task, "test") == missed | {"cut_off": 3}
    file = tmp_path / f"answers/test-{task.key('test')}.scores.json"
    released = file.read_bytes()

    monkeypatch.undo()
    for _ in range(2):
        assert folder.metrics(task, "test") == missed | {"cut_off": 3, "image_acc_normalised": 1.0}
    assert file.read_bytes() == released
