"""Date range options, and formatting of counts and sizes."""

from collections.abc import Callable
from datetime import date, datetime
from functools import partial
from typing import Any, Literal

import click

from xfer_assets.errors import format_count

DATE_PARAM_TYPE = click.DateTime(["%Y-%m-%d"])


type DayArgument = date | Literal["today", "yesterday"]


class RelativeDayParamType(click.DateTime):
    """A date, or `today` or `yesterday`, which each pipeline resolves in its own time zone."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value in ("today", "yesterday"):
            return value
        try:
            return DATE_PARAM_TYPE.convert(value, param, ctx).date()
        except click.BadParameter:
            self.fail(f"{value!r} is not today, yesterday or a date such as 2026-12-01.", param, ctx)


def add_date_options[F: Callable[..., Any]](
    end_option: str = "--to", param_type: click.DateTime = DATE_PARAM_TYPE
) -> Callable[[F], F]:
    """Return a decorator that adds the options --day, --from and `end_option`, for `resolve_date_range`."""
    create_option = partial(click.option, type=param_type, metavar="DAY")
    day_option = create_option("--day", help="A single partition date, such as 2026-12-01.")
    first_day_option = create_option("--from", "first_day", help="Start date of the range.")
    last_day_option = create_option(end_option, "last_day", help="End date of the range, inclusive.")
    return lambda command: day_option(first_day_option(last_day_option(command)))


def resolve_date_range(
    day: datetime | None, first_day: datetime | None, last_day: datetime | None, end_option: str = "--to"
) -> tuple[date, date]:
    first_day, last_day = select_range_bounds(day, first_day, last_day, end_option)
    return first_day.date(), last_day.date()


def select_range_bounds[T](
    day: T | None, first_day: T | None, last_day: T | None, end_option: str = "--to"
) -> tuple[T, T]:
    if day and not (first_day or last_day):
        return day, day
    if day or not (first_day and last_day):
        raise click.UsageError(f"Specify either --day, or both --from and {end_option}.")
    if isinstance(first_day, date) and isinstance(last_day, date) and last_day < first_day:
        raise click.UsageError(f"{end_option} {last_day:%Y-%m-%d} is before --from {first_day:%Y-%m-%d}.")
    return first_day, last_day


def format_rows_and_bytes(row_count: int, size_bytes: int) -> str:
    from tqdm import tqdm

    formatted_size = tqdm.format_sizeof(size_bytes, "B") if size_bytes > 999 else f"{size_bytes}B"
    return f"{format_count(row_count, 'row')}, {formatted_size}"
