"""Self-contained HTML reports, without scripts or external resources."""

from functools import cache
from typing import Any

from khop.errors import escape_control_characters
from khop.report.sections import ImageGallery, Section, TableSection

__all__ = ["ImageGallery", "Section", "TableSection", "render_template"]


def render_template(template: str, **values: Any) -> str:
    return _get_environment().get_template(template).render(values)


@cache
def _get_environment() -> Any:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    settings: dict[str, Any] = {"trim_blocks": True, "lstrip_blocks": True, "finalize": _sanitize}
    loader = PackageLoader("khop.report")
    return Environment(loader=loader, autoescape=True, undefined=StrictUndefined, **settings)


def _sanitize(value: Any) -> Any:
    """Truncate a string `value`, and escape the characters that are invalid in SVG."""
    return escape_control_characters(value[:20_000]) if type(value) is str else value
