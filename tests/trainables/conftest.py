import gc
import shutil

import pytest

from tests.plain import Plain
from tests.trainables.training import start_adapter
from trainables.models.model import Model
from trainables.models.source import Source


@pytest.fixture(scope="module", autouse=True)
def _frozen_heap():
    """DeepSpeed and the out-of-memory retries run the collector, which would walk all of the libraries' objects."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="module")
def _loaded_llava(model_folder):
    return Model.load(Source("llava", "llava", model_folder()))


@pytest.fixture
def llava(_loaded_llava):
    """A model without adapters that the module's tests share. They may change nothing else of it."""
    _loaded_llava.adapters.use([])
    return _loaded_llava


@pytest.fixture(scope="module")
def _plain_pair(_loaded_llava, model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    stack = [folder / "vanilla", folder / "student"]
    for index, adapter in enumerate(stack):
        _loaded_llava.adapters.use(stack[:index])
        start_adapter(_loaded_llava, adapter.name)
        _loaded_llava.adapters.save(adapter, "small")
    return folder, Plain(model_folder(), stack[:1]), Plain(model_folder(), stack)


@pytest.fixture
def pair(_plain_pair, llava, tmp_path):
    """Our model with a student adapter on `tmp_path / "vanilla"`, and the same teacher and student in plain PEFT."""
    folder, teacher, student = _plain_pair
    llava.adapters.use([shutil.copytree(folder / "vanilla", tmp_path / "vanilla")])
    start_adapter(llava, "student")
    return llava, teacher, student
