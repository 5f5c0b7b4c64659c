"""Explicit serialization, so that renaming an attribute cannot change a saved file."""

from collections.abc import Mapping
from dataclasses import fields
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Self, Union, cast, get_args, get_origin, get_type_hints

State = dict[str, Any]
"""A mapping from string keys to JSON values and tensors."""


class Serializable:
    """A dataclass mixin. Each field declares its state key, as in `mean: Annotated[float, "mean"]`.

    A field may hold a `Serializable`, an optional one, or a list or dict of them. If a key is
    missing from a state, the field takes its default value.
    """

    def to_state(self) -> State:
        cls: Any = type(self)
        return {key: _serialize(getattr(self, name)) for name, key, _ in _list_state_fields(cls)}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        present = (field for field in _list_state_fields(cast(Any, cls)) if field[1] in state)
        return cls(**{name: _deserialize(state[key], hint) for name, key, hint in present})


@cache
def _list_state_fields(cls: Any) -> list[tuple[Any, ...]]:
    """Return the attribute name, state key and type of each field of `cls`."""
    hints = get_type_hints(cls, include_extras=True)
    for field in fields(cls):
        if get_origin(hints[field.name]) is not Annotated:
            raise TypeError(f"{cls.__name__}.{field.name} has no state key.")
    return [(field.name, *get_args(hints[field.name])[1::-1]) for field in fields(cls)]


def _serialize(value: Any) -> Any:
    if isinstance(value, list) and value and hasattr(value[0], "to_state"):
        return list(map(_serialize, value))
    if isinstance(value, dict):
        return {key: _serialize(item) for key, item in value.items()}
    return value.to_state() if hasattr(value, "to_state") else value


def _deserialize(value: Any, hint: Any) -> Any:
    if value is None:
        return None
    origin, arguments = get_origin(hint), [item for item in get_args(hint) if item is not NoneType]
    if origin in (Union, UnionType):
        return _deserialize(value, arguments[0])
    if origin is list and hasattr(arguments[0], "from_state"):
        return [_deserialize(item, arguments[0]) for item in value]
    if origin is dict:
        return {key: _deserialize(item, arguments[1]) for key, item in value.items()}
    return hint.from_state(value) if hasattr(hint, "from_state") else value
