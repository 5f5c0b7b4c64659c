"""Validation of option values, and their command-line form."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import Field, field, fields
from functools import cache, partial
from types import NoneType
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from khop.errors import OptionError

OptionsT = TypeVar("OptionsT", bound=Any)
_BUILTIN_SCALAR_TYPES = {NoneType, bool, int, float, str}


def number_field(low: float, high: float = math.inf, *, default: float | None = None) -> Any:
    """Return a dataclass field for a number in the half-open range [`low`, `high`)."""
    return field(default=default, metadata={"low": low, "high": high})


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def to_string_list(names: str | int | Sequence[str] | None) -> list[str]:
    if names is None:
        return []
    return [str(names)] if isinstance(names, str | int) else list(map(str, names))


def validate_options(options: OptionsT) -> OptionsT:
    """Return a copy of `options` with built-in types. Raise OptionError for an invalid value."""
    values = {option.name: _to_builtin(getattr(options, option.name)) for option in fields(options)}
    for option, check in _list_checks(options.__class__):
        if values[option.name] is not None or option.default is not None:
            check(option.name, values[option.name])
    if values.get("fanout") is not None:
        values["fanout"] = _parse_fanout(values["fanout"])
    return type(options)(**values)


@cache  # Every `predict` validates its estimator, and inspecting type hints is slow.
def _list_checks(options_class: Any) -> list[tuple[Field, partial[None]]]:
    """Return each field that has choices or a range, with a function that checks its value."""
    hints, checks = get_type_hints(options_class), []
    for option in fields(options_class):
        types = (hints[option.name], *get_args(hints[option.name]))
        literals = [hint for hint in types if get_origin(hint) is Literal]
        if choices := [choice for hint in literals for choice in get_args(hint)]:
            checks.append((option, partial(check_choice, choices=choices)))
        if bounds := option.metadata:
            checks.append((option, partial(_check_range, is_integer=float not in types, **bounds)))
    return checks


def _parse_fanout(value: Any) -> list[int]:
    items = value if isinstance(value, list) else [value]
    tokens = " ".join(map(str, items)).replace(",", " ").split()
    if not tokens or not all(re.fullmatch(r"-1|[1-9][0-9]{0,8}", token) for token in tokens):
        raise OptionError(
            f"--fanout cannot be {' '.join(tokens)!r}. Pass one integer per hop, as in "
            "15,10,5, or -1 for all neighbours."
        )
    return list(map(int, tokens))


def check_choice(name: str, value: Any, choices: list[str]) -> None:
    if value not in choices:
        raise OptionError(f"{format_flag(name)} cannot be {value!r}. Choose {', '.join(choices)}.")


def check_top(top: Any) -> int:
    _check_range("top", top := _to_builtin(top), is_integer=True, low=1, high=math.inf)
    return top


def _check_range(name: str, value: Any, is_integer: bool, low: float, high: float) -> None:
    if not (isinstance(value, int if is_integer else int | float) and low <= value < high):
        expected = f"{'an integer' if is_integer else 'a number'} of at least {low}"
        limit = f" and below {high:,}" if high < math.inf else ""
        raise OptionError(f"{format_flag(name)} cannot be {value!r}. Pass {expected}{limit}.")


def _to_builtin(value: Any) -> Any:
    """Convert NumPy scalars and arrays, pandas indexes and other collections to JSON types."""
    if type(value) in _BUILTIN_SCALAR_TYPES:
        return value
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(value)
    if isinstance(value, Iterable) and not isinstance(value, str | Mapping):
        return list(map(_to_builtin, value))
    return value


def get_overrides(options: object, *groups: Any) -> dict[str, Any]:
    """Return the fields of the dataclasses `groups` that are not None or "auto" in `options`."""
    names = [option.name for group in groups for option in fields(group)]
    values = {name: getattr(options, name) for name in names}
    return {name: value for name, value in values.items() if value not in (None, "auto")}
