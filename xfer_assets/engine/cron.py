"""Intervals of cron expressions."""

from datetime import UTC, datetime, timedelta
from functools import cache
from itertools import pairwise

from croniter import croniter, croniter_range

_SAMPLED_DAY_COUNT = 32


@cache
def compute_longest_interval(cron: str) -> timedelta:
    """Return the longest interval between consecutive ticks of `cron`, within a day or across days."""
    tick = croniter(cron, datetime(2024, 1, 1, tzinfo=UTC) - timedelta(seconds=1)).get_next(datetime)
    first_day_ticks = list(croniter_range(tick, tick.replace(hour=23, minute=59, second=59), cron))
    intervals = [later_tick - earlier_tick for earlier_tick, later_tick in pairwise(first_day_ticks)]
    last_tick_time = first_day_ticks[-1].timetz()
    for _ in range(_SAMPLED_DAY_COUNT):
        last_tick = datetime.combine(tick.date(), last_tick_time)
        tick = croniter(cron, last_tick).get_next(datetime)
        intervals.append(tick - last_tick)
    return max(intervals)
