import importlib
import sys

import pytest

from trainables.benchmarks import benchmarks
from trainables.errors import InputError
from trainables.methods import methods
from trainables.models.families.base import families
from trainables.plugins import import_plugins


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """A function that imports a plugin whose class `Mine` has a given base class and name."""
    monkeypatch.syspath_prepend(tmp_path)
    classes = []

    def load(package, base, name):
        source = f"from {package} import {base}\nclass Mine({base}):\n    name = '{name}'\n"
        (tmp_path / "my_plugin.py").write_text(source)
        if classes:
            importlib.reload(sys.modules["my_plugin"])
        import_plugins(["my_plugin"])
        classes.append(sys.modules["my_plugin"].Mine)
        return classes[-1]

    yield load
    del sys.modules["my_plugin"]
    for kind in classes:  # a class outlives its module
        kind.name = None


KINDS = pytest.mark.parametrize(
    ("find", "package", "base", "taken"),
    [
        (methods, "trainables.methods", "ForgetPasses", "ga"),
        (families, "trainables.models.families", "Family", "llava"),
        (benchmarks, "trainables.benchmarks", "Benchmark", "idunlearn"),
    ],
)


@KINDS
def test_a_name_that_is_taken_is_refused_with_both_classes(find, package, base, taken, plugin):
    built_in = find()[taken]
    plugin(package, base, taken)
    both = f"my_plugin.Mine and {built_in.__module__}.{built_in.__name__} are both named '{taken}'"
    with pytest.raises(InputError, match=both):
        find()


@KINDS
def test_a_reloaded_plugin_replaces_itself(find, package, base, taken, plugin):
    first, second = (plugin(package, base, "mine") for _ in range(2))
    assert find()["mine"] is second is not first
