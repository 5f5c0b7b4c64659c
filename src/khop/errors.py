"""Exception classes. For a `KhopError`, the command prints the message and exits with status 2."""

import re

# Terminal control codes, bidirectional overrides, and code points that are invalid in XML.
_UNPRINTABLE = re.compile(
    r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def escape_control_characters(text: object) -> str:
    """Return `str(text)` with control characters escaped, since it may contain user data."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


class KhopError(ValueError):
    """An error that the user can fix. The message names the cause and the fix."""

    def __str__(self) -> str:
        return escape_control_characters(super().__str__())


class DataError(KhopError):
    """A table, graph or model file is invalid."""


class OptionError(KhopError):
    """An option's value is invalid, or conflicts with another option."""


class DivergenceError(OptionError):
    """The loss or the weights were NaN or infinite at every validation step."""

    def __str__(self) -> str:
        return "Training diverged: the loss or the weights are not finite. Try a lower --lr."


class RankFailureError(RuntimeError):
    """Another rank of a distributed job exited or timed out. The command exits with status 1."""
