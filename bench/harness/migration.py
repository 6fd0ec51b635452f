"""Records of format 1, in which each command had a layout of its own, as the rows of today's.

What today's commands still measure becomes their rows. All the rest is kept too, under the names it had.
"""

from collections.abc import Iterator
from typing import Any

from .rows import Figure, Row

Stored = dict[str, Any]

_HEAD = ("command", "date", "commit", "rehearsal", "hardware", "versions")
_LAYERS = {"swbn": "SWBN", "iternorm": "IterNorm"}
_WHITENINGS = {"none": "none", "published": "published IterNorm", "ours": "whiten.IterNorm"}
_SECONDS = ("time", "new", "cached", "floor", "baseline_needed", "baseline_floor", "bandwidth", "matrix")


def from_version_1(stored: Stored) -> tuple[Stored, list[Row]]:
    """The fields of the record's head, and its rows. This takes `stored` apart."""
    head = {key: stored.pop(key) for key in _HEAD}
    head["path"] = stored.pop("path", None) or next((case["path"] for case in stored.get("cases", ())), "")
    kind = stored.pop("kind")
    readers = {"layers": _layers, "networks": _networks, "overhead": _overhead, "gpu_suite": _suite}
    rows = list(readers[kind](stored)) if kind in readers else []
    return head, [*rows, *_remainder(stored, f"earlier {kind}", "all")]


def _time(stored: Stored, unit: str = "s") -> Figure:
    return Figure(stored["median"], unit, quartiles=(stored["q1"], stored["q3"]))


def _step(variant: Stored) -> dict[str, Figure]:
    time, peak = variant.pop("time"), variant.pop("peak_bytes")
    figures = {"Step time": _time(time), "Rounds": Figure(time["rounds"], "count")}
    return figures if peak is None else figures | {"Peak memory": Figure(peak, "B")}


def _passes(variant: Stored) -> dict[str, Figure]:
    both, forward = variant.pop("both"), variant.pop("forward", None)
    variant["rounds"] = both["rounds"]
    if forward is None:
        return {"Both": _time(both)}
    backward = Figure(both["median"] - forward["median"], "s")
    return {"Forward": _time(forward), "Backward": backward, "Both": _time(both)}


def _layers(stored: Stored) -> Iterator[Row]:
    for case in stored["cases"]:
        timed = {name: variant for name, variant in case["variants"].items() if "both" in variant}
        seconds = {name: variant["both"]["median"] for name, variant in timed.items()}
        for name, variant in timed.items():
            figures, own = _passes(variant), seconds[name]
            if "x10" not in name and (other := seconds.get("batchnorm" + ":graph" * ("graph" in name))):
                figures["/ BatchNorm"] = Figure(own / other, "×")
            if name in _LAYERS and (other := seconds.get(f"published-{name}")):
                figures["Speed-up"] = Figure(other / own, "×")
            if name.startswith("zca") and ":" not in name and (other := seconds.get("iternorm")):
                figures["/ IterNorm"] = Figure(own / other, "×")
            if "saved_bytes" in variant:
                figures["Saved / input"] = Figure(variant["saved_bytes"] / case["input_bytes"], "×")
            if "floor" in variant:
                figures["Share of ceiling"] = Figure(max(variant["floor"].values()) / own, "%")
            yield Row("layers", {"Case": case["name"], "Variant": name}, figures)


def _networks(stored: Stored) -> Iterator[Row]:
    for network in stored["networks"]:
        title = "{model}, batch {batch_size} at {image_size} px".format(**network)
        title += ", contiguous" * (network["layout"] == "contiguous") + ", autocast" * network["autocast"]
        for name, variant in network["variants"].items():
            layer, _, size = name.partition(":")
            figures = _step(variant)
            if found := variant.pop("overhead", None):
                ratio, low, high = (1 + found[key] for key in ("median", "low", "high"))
                figures["/ BatchNorm"] = Figure(ratio, "×", (low, high))
            labels = {"Network": title, "Norm": _LAYERS.get(layer, "BatchNorm"), "Groups of": size}
            yield Row("networks", labels, figures)


def _overhead(stored: Stored) -> Iterator[Row]:
    steps, layers = stored["step"]["variants"], stored["layer"]["variants"]
    title = "{model}, batch {batch_size} at {image_size} px".format(**stored["step"])
    plain, published = steps["none"]["time"]["median"], layers["published"]["both"]["median"]
    for name, variant in steps.items():
        figures = _step(variant)
        if found := variant.pop("overhead", None):
            figures["Overhead"] = Figure(found["median"], "+%", (found["low"], found["high"]))
        yield Row("overhead", {"SimCLR step": title, "Whitening": _WHITENINGS[name]}, figures)
    for name, variant in layers.items():
        own, shape = variant["both"]["median"], "{} × {}".format(*stored["layer"]["shape"])
        shares = {"Speed-up": Figure(published / own, "×"), "Two calls / step": Figure(2 * own / plain, "%")}
        labels = {"Layer alone": shape, "Whitening": _WHITENINGS[name]}
        yield Row("layer_alone", labels, _passes(variant) | shares)


def _suite(stored: Stored) -> Iterator[Row]:
    measured: dict[tuple[str, ...], Row] = {}  # `layers` comes after `headline`, and replaces its rows
    for name, stage in stored["stages"].items():
        yield Row("suite", {"Stage": name}, {"Status": Figure(stage.pop("status"))})
        if result := stage.pop("result", None):
            del result["format_version"]
            measured |= {row.key: row for row in from_version_1(result)[1]}
    yield from measured.values()


def _remainder(stored: Stored, topic: str, place: str) -> Iterator[Row]:
    """A row for each dictionary, with its plain values. The dictionaries of a list share a topic."""
    figures, inner = {}, []
    for key, value in stored.items():
        if isinstance(value, dict) and "q1" in value:
            figures[key] = _time(value, "×" if key == "ratio" else "s")
            figures[f"{key} rounds"] = Figure(value["rounds"], "count")
        elif isinstance(value, dict):
            inner.append((value, f"{topic}.{key}", place))
        elif isinstance(value, list) and value and isinstance(value[0], dict):
            inner += [(item, f"{topic}.{key}", f"{place}.{index}") for index, item in enumerate(value)]
        elif isinstance(value, float) and (key in _SECONDS or key.endswith("seconds")):
            figures[key] = Figure(value, "s")
        else:
            figures[key] = Figure(value if isinstance(value, float) else str(value))
    if figures:
        yield Row(topic, {"Place": place}, figures)
    for part in inner:
        yield from _remainder(*part)
