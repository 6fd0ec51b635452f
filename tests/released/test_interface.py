"""Calls and command lines written for a release still mean the same. Additions are free."""

from inspect import Parameter

import pytest

from .usage import arguments_of, each_case, parameters_of

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
# A wider nargs takes all that the narrower one took.
WIDER_NARGS = {None: ("?", "+", "*"), 0: ("?", "*"), "?": ("*",), "+": ("*",)}

# What has changed on purpose. CHANGELOG.md gives the upgrade step for each.
NEW_DEFAULTS = {
    ("IterNorm", "T"): "auto",  # which is 5 in every layer that a release could make
    ("IterNorm", "momentum"): "auto",
    ("ZCANorm", "momentum"): "auto",
    ("CholeskyNorm", "momentum"): "auto",
    ("SWBN", "alpha"): 1e-4,
    ("functional.swbn", "alpha"): 1e-4,
    ("functional.inv_sqrt", "T"): None,
}
NOW_BY_KEYWORD = {("Whitener.partial_fit", "mask")}  # scikit-learn passes y in its place


@pytest.mark.parametrize(("folder", "name", "released"), each_case("signatures.json"))
def test_old_calls_bind_as_they_did(folder, name, released):
    today = parameters_of(name)
    for position, (key, then) in enumerate(released.items()):
        kind = getattr(Parameter, then["kind"])
        if kind in VARIADIC:
            assert kind in [parameter.kind for parameter in today.values()], f"{key} is gone"
            continue
        assert key in today, f"{key} is gone"
        if (name, key) not in NOW_BY_KEYWORD:
            assert today[key].kind in (kind, Parameter.POSITIONAL_OR_KEYWORD), f"{key} is passed differently"
            assert kind not in POSITIONAL or list(today).index(key) == position, f"{key} has moved"
        if "default" in then:
            allowed = then["default"], NEW_DEFAULTS.get((name, key), then["default"])
            assert today[key].default in allowed, f"{key} has another default"
    for key, parameter in today.items():
        if key not in released and parameter.kind not in VARIADIC:
            assert parameter.default is not Parameter.empty, f"the new {key} is required"


@pytest.mark.parametrize(("folder", "command", "released"), each_case("commands.json"))
def test_old_command_lines_are_accepted(folder, command, released):
    today = arguments_of(command)
    for flag, then in released.items():
        assert flag in today, f"{flag} is gone"
        action = today[flag]
        nargs = then["nargs"]
        assert action.nargs in (nargs, *WIDER_NARGS.get(nargs, ())), f"{flag} takes other values"
        if action.choices is not None:
            assert then["choices"] is not None, f"{flag} took any value"
            assert set(then["choices"]) <= set(action.choices), f"{flag} has lost a choice"
        if "default" in then and not then["required"]:
            assert str(action.default) == then["default"], f"{flag} has another default"
    for flag, action in today.items():
        assert not action.required or released.get(flag, {}).get("required"), f"{flag} is now required"
