"""The date placeholders of paths, filters, constants and subjects: {day}, {next_day}, {day:%Y%m%d}."""

import re
from collections.abc import Callable, Collection
from datetime import date, timedelta
from typing import Any

_PLACEHOLDER_PATTERN = re.compile(r"\{(next_)?day(?::([^{}%\s]*%[^{}]*))?\}")
_DEFAULT_FORMAT = "%Y-%m-%d"
# The strftime directives that include the day of the month or of the year, with any padding flag.
_DAY_DIRECTIVE_PATTERN = re.compile(r"%[-_0^]?[cdDeFjsx]")


def replace_date_placeholders(template: str, render_date: Callable[[int, str], str]) -> str:
    """Replace each placeholder in `template` by `render_date(offset_days, strftime_format)`."""
    return _PLACEHOLDER_PATTERN.sub(lambda match: render_date(bool(match[1]), match[2] or _DEFAULT_FORMAT), template)


def render_date_template(template: Any, partition_date: date) -> Any:
    """Render the placeholders of `template`, a string or nested lists and dicts, for `partition_date`."""
    if isinstance(template, dict):
        return {key: render_date_template(value, partition_date) for key, value in template.items()}
    if isinstance(template, list):
        return [render_date_template(element, partition_date) for element in template]
    if not isinstance(template, str):
        return template
    return replace_date_placeholders(
        template, lambda offset_days, date_format: format(partition_date + timedelta(offset_days), date_format)
    )


def has_date_placeholder(template: object) -> bool:
    """Return whether `template` has a placeholder whose format includes the day of the month or of the year."""
    matches = _PLACEHOLDER_PATTERN.findall(repr(template))
    return any(
        _DAY_DIRECTIVE_PATTERN.search((date_format or _DEFAULT_FORMAT).replace("%%", "")) for _, date_format in matches
    )


def count_date_selection_stages(pipeline: list[dict[str, Any]], date_variables: Collection[str] = ()) -> int:
    """Return the number of stages up to the last $match that has a date placeholder or one of `date_variables`."""
    match_filters = enumerate((repr(stage.get("$match")) for stage in pipeline), 1)
    return max(
        (
            stage_number
            for stage_number, filter_repr in match_filters
            if has_date_placeholder(filter_repr)
            or any(variable_name in filter_repr for variable_name in date_variables)
        ),
        default=0,
    )
