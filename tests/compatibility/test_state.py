"""The keys of a saved state are declared, and independent of attribute names."""

from dataclasses import dataclass
from typing import Annotated

import pytest

from khop.utils.state import Serializable


@dataclass
class Scaler(Serializable):
    mean: Annotated[float, "mean"]
    scale: Annotated[float, "scale"] = 1.0


@dataclass
class Pipeline(Serializable):
    first: Annotated[Scaler | None, "first"]
    steps: Annotated[list[Scaler], "steps"]
    by_column: Annotated[dict[str, Scaler], "by_column"]


def test_field_without_a_key_raises():
    @dataclass
    class Incomplete(Serializable):
        mean: Annotated[float, "mean"]
        scale: float = 1.0

    with pytest.raises(TypeError, match=r"Incomplete\.scale has no state key"):
        Incomplete(0.0).to_state()
    with pytest.raises(TypeError, match=r"Incomplete\.scale has no state key"):
        Incomplete.from_state({"mean": 0.0, "scale": 1.0})


def test_renamed_attribute_keeps_its_key():
    @dataclass
    class RenamedScaler(Serializable):
        std: Annotated[float, "scale"]
        location: Annotated[float, "mean"]

    state = Scaler(mean=2.0, scale=3.0).to_state()
    assert RenamedScaler.from_state(state) == RenamedScaler(std=3.0, location=2.0)
    assert RenamedScaler(std=3.0, location=2.0).to_state() == state == {"mean": 2.0, "scale": 3.0}


def test_missing_key_gives_the_default_or_raises():
    assert Scaler.from_state({"mean": 2.0}) == Scaler(2.0, 1.0)
    with pytest.raises(TypeError, match="mean"):
        Scaler.from_state({"scale": 2.0})


@pytest.mark.parametrize("first", [None, Scaler(1.0)])
def test_nested_objects_round_trip(first):
    pipeline = Pipeline(first, [Scaler(2.0)], {"x": Scaler(3.0)})
    state = pipeline.to_state()
    assert state["steps"] == [{"mean": 2.0, "scale": 1.0}]
    assert state["by_column"] == {"x": {"mean": 3.0, "scale": 1.0}}
    assert Pipeline.from_state(state) == pipeline
