"""What a release stored evaluates as it did then, and trains on with the same outputs and gradients."""

import copy
import io
import re

import pytest
import torch

import whiten

from .usage import (
    assert_same,
    each_case,
    evaluate,
    evaluate_and_train,
    load_tensors,
    read_json,
    transform_and_fit,
)

each_state = pytest.mark.parametrize(("folder", "name", "case"), each_case("state_dicts/expected.pt"))
each_whitener = pytest.mark.parametrize(("folder", "name", "case"), each_case("whiteners/expected.pt"))
each_model = pytest.mark.parametrize(("folder", "name", "case"), each_case("models/expected.pt"))
each_folded = pytest.mark.parametrize(("folder", "name", "case"), each_case("folded/expected.pt"))


def unpickle(file):
    return torch.load(file, weights_only=False)  # a whole model needs it, and these are the project's own


def saved_again(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return unpickle(file)


each_copy = pytest.mark.parametrize(
    "copied", [pytest.param(lambda m: m, id="as_is"), copy.deepcopy, saved_again]
)


def promised(seen):
    """All but what follows from `running_wm` after a step. The releases averaged the batches' matrices."""
    averaged = [name for name in seen if name.endswith("running_wm")]
    left_out = [*averaged, "evaluation after the step"] if averaged else []
    return {name: tensor for name, tensor in seen.items() if name not in left_out}


def loaded(folder, name, case, **arguments):
    layer = getattr(whiten, case["layer"])(**arguments | case["arguments"])
    layer.load_state_dict(load_tensors(folder / f"{name}.pt"))
    return layer


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "reference"])
@each_state
def test_a_state_dict_evaluates_and_trains_under_the_defaults_of_its_release(folder, name, case, fused):
    signature = read_json(folder.parent / "signatures.json")[case["layer"]]
    defaults = {key: signature[key]["default"] for key in ("momentum", "alpha") if key in signature}
    layer = loaded(folder, name, case, fused=fused, **defaults)
    assert_same(evaluate_and_train(layer, case["x"]), promised(case["seen"]))


@each_state
def test_a_state_dict_evaluates_under_todays_defaults_and_after_being_saved_again(folder, name, case):
    layer, twin = loaded(folder, name, case), getattr(whiten, case["layer"])(**case["arguments"])
    twin.load_state_dict(layer.state_dict())
    for each in (layer, twin):
        assert_same({"y": evaluate(each, case["x"])}, {"y": case["seen"]["evaluation"]})


@pytest.mark.parametrize(
    ("folder", "name", "case"),
    [
        param
        for param in each_case("state_dicts/expected.pt")
        if "state running_wm" in param.values[2]["seen"] and "cumulative" not in param.id
    ],
)
def test_the_evaluation_of_a_state_dict_follows_further_training(folder, name, case):
    layer = loaded(folder, name, case)
    with torch.no_grad():
        for _ in range(100):  # which leaves the stored statistics a share of 3e-5
            layer(case["x"])
    assert_same({"y": evaluate(layer, case["x"])}, {"y": case["seen"]["training"]}, tolerance=1e-2)


@each_copy
@each_model
def test_a_pickled_model_evaluates_and_trains(folder, name, case, copied):
    model = copied(unpickle(folder / f"{name}.pt"))
    assert_same(evaluate_and_train(model, case["x"]), promised(case["seen"]))


def assert_same_whitener(whitener, name, case):
    # A fit on few samples may be shrunk when it is solved anew.
    left_out = "products after more data" if name == "few-samples" else None
    expected = {key: tensor for key, tensor in case["seen"].items() if key != left_out}
    assert_same(transform_and_fit(whitener, case["x"]), expected)


@each_whitener
def test_a_whiteners_state_transforms_and_fits_on(folder, name, case):
    whitener = whiten.Whitener(**case["arguments"])
    whitener.load_state_dict(load_tensors(folder / f"{name}-state.pt"))
    assert_same_whitener(whitener, name, case)


@each_copy
@pytest.mark.parametrize("suffix", ["", "-unsolved"])
@each_whitener
def test_a_pickled_whitener_transforms_and_fits_on(folder, name, case, suffix, copied):
    whitener = copied(unpickle(folder / f"{name}{suffix}.pt"))
    assert whitener.get_params().items() >= case["arguments"].items() and "Whitener(8" in repr(whitener)
    assert_same_whitener(whitener, name, case)


@pytest.mark.parametrize(("folder", "name", "case"), each_case("whiteners/expected.pt")[:1])
def test_an_unfitted_whitener_opens_and_fits(folder, name, case):
    from_state = whiten.Whitener(method="pca", n_components=3)
    from_state.load_state_dict(load_tensors(folder / "unfitted-state.pt"))
    x = torch.randn(2000, 8)
    for whitener in (from_state, unpickle(folder / "unfitted.pt")):
        torch.testing.assert_close(whitener.fit_transform(x).T.cov(), torch.eye(3))


@each_model
def test_a_pickled_model_prints_its_settings(folder, name, case):
    lines = repr(unpickle(folder / f"{name}.pt")).splitlines()
    for now, then in zip(lines, case["repr"].splitlines(), strict=True):
        assert set(re.split(r"[(), ]+", then)) <= set(re.split(r"[(), ]+", now))


@pytest.mark.parametrize(
    ("folder", "name", "case"),
    [param for param in each_case("models/expected.pt") if param.values[2]["folds"]],
)
def test_a_pickled_model_folds_if_it_did(folder, name, case):
    model = unpickle(folder / f"{name}.pt")
    evaluate(model, case["x"])  # gives an unsized layer its width
    assert_same({"y": evaluate(whiten.fold(model), case["x"])}, {"y": case["seen"]["evaluation"]})


@each_copy
@each_folded
def test_a_folded_model_evaluates(folder, name, case, copied):
    model = copied(unpickle(folder / f"{name}.pt"))
    assert [type(module).__name__ for module in model.modules()] == case["classes"]
    assert all(kind in repr(model) for kind in case["classes"])
    for x, y in case["calls"]:
        assert_same({"y": evaluate(model, x)}, {"y": y})


@each_folded
def test_a_folded_state_dict_loads_into_a_model_folded_today(folder, name, case):
    model = whiten.fold(unpickle(folder.parent / "models" / f"{name}.pt"))
    for tensor in model.state_dict().values():
        tensor.zero_()
    model.load_state_dict(load_tensors(folder / f"{name}-state.pt"))
    for x, y in case["calls"]:
        assert_same({"y": evaluate(model, x)}, {"y": y})


@pytest.mark.parametrize(("folder", "name", "case"), each_case("exported/expected.pt"))
def test_an_exported_program_runs(folder, name, case):
    writer = read_json(folder.parent / "release.json")["torch"]
    if torch.__version__ < tuple(map(int, writer.split(".")[:2])):
        pytest.skip(f"torch {writer} wrote the program, and an older torch need not read its format")
    program = torch.export.load(folder / f"{name}.pt2")
    assert_same({"y": program.module()(case["x"])}, {"y": case["y"]})
