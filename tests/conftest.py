import os
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import settings

from sweeper.runtime.privacy import silence_libraries
from trainables.data.people.synth import PeopleOptions, write_people
from trainables.data.synth_documents import write_documents

silence_libraries()
os.environ.update(
    HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME="lo", RAY_ADDRESS="local", AWS_EC2_METADATA_DISABLED="true"
)
os.environ["OMP_NUM_THREADS"] = "1"  # the models are tiny, and other tests need the cores
os.environ.pop("MLFLOW_TRACKING_URI", None)
os.environ.pop(
    "PYTHONDONTWRITEBYTECODE", None
)  # or each of the many child processes compiles the source again
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


# These start first, so that the short files fill the gaps at the end. The first runs the demo, and the last two
# wait for it, so those between give the other xdist worker something to do meanwhile.
LONGEST_FILES = [
    "test_run.py",
    "test_cluster.py",
    "test_autoscaling.py",
    "test_recovery.py",
    "test_private_ray.py",
    "test_shared_ray.py",
]


def pytest_collection_modifyitems(items):
    order = {Path(__file__).parent / "sweeper" / name: rank for rank, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: order.get(item.path, len(order)))


@pytest.fixture(scope="session")
def shared_tmp_path(tmp_path_factory):
    """A temporary folder that all xdist workers see."""
    folder = tmp_path_factory.getbasetemp()
    return folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder


@pytest.fixture(scope="session", autouse=True)
def _temporary_user_folders(shared_tmp_path):
    os.environ["XDG_CACHE_HOME"] = str(shared_tmp_path / "cache")
    os.environ["XDG_CONFIG_HOME"] = str(shared_tmp_path / "config")


@pytest.fixture(scope="session")
def cards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data") / "cards"
    write_documents(folder, 40, seed=1)
    return folder


@pytest.fixture(scope="session")
def task(cards):
    from trainables.benchmarks.docprivacy import DocPrivacy

    return DocPrivacy(data=str(cards), max_new_tokens=8, split={"train": 10}).tasks(cards)[0]


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """Eight people in IDUnlearn-Bench's layout, with the release's numbers of records and probes."""
    folder = tmp_path_factory.mktemp("data") / "release"
    write_people(folder, 8, 1, PeopleOptions())
    return folder


@pytest.fixture(scope="session")
def people_task(tmp_path_factory):
    """A few records of each kind: without an image, with one and with two."""
    from trainables.benchmarks.idunlearn import IDUnlearn

    folder = tmp_path_factory.mktemp("data") / "people"
    write_people(folder, 3, 1, PeopleOptions(attributes=2, views=2, links=True))
    task = IDUnlearn(data=str(folder), scopes="forget-1", forget_links=True, max_new_tokens=4).tasks(folder)[
        0
    ]

    def few(records):
        return [row for count in (2, 0, 1) for row in [r for r in records if len(r.pictures) == count][-2:]]

    forget, retain = few(task.forget_records), few(task.retain)
    return replace(task, forget_records=forget, retain=retain, training=forget + retain)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A function from a family's name to a small checkpoint of its real classes, with random weights."""
    from functools import cache

    from tests.small_models import BUILDERS, GENERAL, LANGUAGE_MODELS

    @cache
    def build(family="llava"):
        folder = tmp_path_factory.mktemp(family)
        for part in (BUILDERS | GENERAL | LANGUAGE_MODELS)[family]():
            part.save_pretrained(folder)
        return folder

    return build


@pytest.fixture
def load_model(model_folder):
    from trainables.models.model import Model
    from trainables.models.source import Source

    def load(family="llava", features=None, strategy=None, device="cpu", **options):
        return Model.load(Source(family, family, model_folder(family), **options), features, device, strategy)

    return load
