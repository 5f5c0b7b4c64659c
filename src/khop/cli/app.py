"""The Cyclopts app and shared helpers. Commands import lazily, so that `--help` is fast."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, Literal

from cyclopts import App, Parameter

import khop
from khop.errors import escape_control_characters

app = App(
    name="khop",
    help=khop.__doc__,
    version=khop.__version__,
    default_parameter=Parameter(negative_iterable=(), negative_none=()),
    suppress_keyboard_interrupt=False,
)

COMPILE_MESSAGE = "Compiling kernels for this processor; later runs reuse them."
FLATTEN = Parameter(name="*")  # Each field of a dataclass becomes a top-level option.
Flag = Annotated[bool, Parameter(negative=())]
Force = Annotated[bool, Parameter(negative=(), help="Overwrite an existing output.")]
AsJson = Annotated[bool, Parameter(name="--json", negative=(), help="Print the result as JSON.")]


def dispatch_command(argv: Sequence[str]) -> None:
    """Parse `argv` and run its command. Errors propagate to the caller."""
    app(argv, exit_on_error=False, print_error=False, result_action="return_none")


@app.command
def completion(shell: Literal["bash", "zsh", "fish"], /) -> None:
    """Print a shell completion script.

    Example: `source <(khop completion bash)`
    """
    print(app.generate_completion(shell=shell))


def print_text(result: object) -> None:
    print(escape_control_characters(result), flush=True)


def print_json(result: Any) -> None:
    print_text(json.dumps(result, indent=2))


@contextmanager
def open_logger(quiet: bool) -> Iterator[logging.Logger]:
    """Yield a logger that also reports kernel compilation, which can take several seconds."""
    from khop.kernels import install_compile_listener
    from khop.training.progress import create_logger

    logger = create_logger(quiet)
    with install_compile_listener(lambda: logger.info(COMPILE_MESSAGE)):
        yield logger
