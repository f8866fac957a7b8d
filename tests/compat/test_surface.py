"""Everything in the latest release's surface.json is still there. More may have been added."""

import json
from importlib import import_module
from pathlib import Path

import pytest

import sweeper
from tests.compat import surface
from tests.compat.internals import load_spec


@pytest.fixture(scope="module")
def released():
    return json.loads((Path(__file__).parent / "promised/surface.json").read_bytes())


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
