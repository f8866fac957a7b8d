"""Everything in a release's surface.json is still there. More may have been added."""

import inspect
import json
import pickle
import sys
from importlib import import_module

import pytest

import sweeper
from tests.compat import surface
from tests.compat.internals import load_spec
from trainables.example import examples_key


@pytest.fixture(scope="module")
def released(release_folder):
    return json.loads((release_folder / "surface.json").read_bytes())


def flat(value, key=""):
    """Return nested dictionaries and lists of dictionaries as one dictionary with dotted keys."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = dict(enumerate(value))
    if not isinstance(value, dict) or not value:
        return {key: value}
    return {k: v for name, item in value.items() for k, v in flat(item, f"{key}.{name}").items()}


def assert_kept(released, current):
    expected, found = flat(released), flat(current)
    assert {key: found.get(key, "(gone)") for key in expected} == expected


def lost(released, current):
    """Return the released lists' items that the current ones lack, and the names of lists that are gone."""
    items = [
        (name, item) for name in released for item in released[name] if item not in current.get(name, ())
    ]
    return items + sorted(released.keys() - current.keys())


def test_commands_keep_their_arguments_and_flags(released):
    current = surface.commands()
    assert_kept(released["commands"], current)
    for command, params in released["commands"].items():
        required = {name for name, traits in current[command].items() if traits["required"]}
        assert required <= params.keys()


def test_spec_keys_and_their_choices_remain(released):
    assert lost(released["spec keys"], surface.spec_keys()) == []


def test_spec_keys_keep_their_defaults(released):
    for benchmark, defaults in released["defaults"].items():
        assert_kept(defaults, surface.minimal_spec(benchmark, defaults["methods"]).resolved())


def test_a_spec_that_spells_out_every_key_is_accepted(released):
    for defaults in released["defaults"].values():
        benchmark = dict(defaults["benchmark"])
        document = defaults | {"benchmark": benchmark, "mlflow": {"uri": None, "experiment": "trials"}}
        document["profiles"] = {"quick": {"seeds": [1]}}
        if benchmark.pop("scopes", None):  # they may stand at the top too
            document["scopes"] = ["forget-5"]
        assert_kept(defaults, surface.load(document).resolved())


def test_shipped_specs_and_their_profiles_remain(released):
    assert lost(released["shipped specs"], surface.profiles()) == []
    for name in released["shipped specs"]:
        assert load_spec(name).name == name


def test_the_python_interface_keeps_its_signatures(released):
    for name, parameters in released["signatures"].items():
        current = surface.signatures()[name]
        assert current[: len(parameters)] == parameters
        assert all("=" in added for added in current[len(parameters) :])


def test_the_python_interface_refuses_bad_input_with_input_error(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(sweeper.InputError, match="benchmark"):
        sweeper.run({"models": ["owner/model"]})
    with pytest.raises(sweeper.InputError, match="sedes"):
        sweeper.run("demo", overrides={"sedes": [1]})
    with pytest.raises(sweeper.InputError, match="huge"):
        sweeper.run("druf-gamma", profile="huge")
    for function in (sweeper.load_results, sweeper.front):
        with pytest.raises(sweeper.InputError, match="not a run folder"):
            function(tmp_path)
    assert sweeper.InputError is import_module("trainables.errors").InputError


@pytest.mark.slow  # some of the modules import transformers
def test_what_the_examples_import_can_still_be_imported(released):
    current = {module: dir(import_module(module)) for module in released["imports"]}
    assert lost(released["imports"], current) == []


def test_what_the_examples_override_is_still_on_their_base_classes(released):
    def attributes(path):
        module, name = path.split(":")
        base = getattr(import_module(module), name)
        # A name that is only read where a subclass sets it needs no value, just a declaration.
        declared = [name for parent in base.__mro__ for name in inspect.get_annotations(parent)]
        return dir(base) + declared

    assert lost(released["overrides"], {path: attributes(path) for path in released["overrides"]}) == []


@pytest.mark.slow
def test_a_released_path_gives_the_very_module_that_sweeper_uses(released):
    """A second copy of a module would define, and register, its classes twice."""
    for path in [*released["imports"], *released["example modules"]]:
        module = import_module(path)
        ours = [loaded for name, loaded in sys.modules.items() if name.startswith("trainables.")]
        assert {loaded for loaded in ours if loaded.__file__ == module.__file__} == {module}


def test_a_released_pickle_of_an_example_loads(released):
    example = pickle.loads(bytes.fromhex(released["pickled example"]["hex"]))
    assert example == surface.EXAMPLE
    assert example.pictures[0].path == surface.PICTURE.path  # equality leaves it out
    assert examples_key([example]) == released["pickled example"]["key"]
