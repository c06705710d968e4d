"""Windows, cron ticks and backoff. Times are seconds since the epoch, by the database's clock."""

from datetime import datetime
from zoneinfo import ZoneInfo

from bgops.options import Window


def is_open(window: Window, now: float) -> bool:
    wall = datetime.fromtimestamp(now, window.zone).time()
    if window.opens < window.closes:
        return window.opens <= wall < window.closes
    return wall >= window.opens or wall < window.closes


def until_open(window: Window, now: float) -> float:
    """Seconds until the wall clock is next inside the window.

    It tries each minute, so an hour that daylight saving skips or repeats needs no rule of its own.
    """
    if is_open(window, now):
        return 0.0
    minute = now // 60 * 60 + 60
    while not is_open(window, minute):
        minute += 60
    return minute - now


def next_tick(cron: str, zone: ZoneInfo, after: float) -> float:
    from cronsim import CronSim

    # During the hour that repeats when daylight saving ends, cronsim can return a time in the past.
    ticks = (tick.timestamp() for tick in CronSim(cron, datetime.fromtimestamp(after, zone)))
    return next((tick for tick in ticks if tick > after), float("inf"))


def deadline_backoff(earlier_misses: int) -> float:
    """Each miss costs the server a whole batch of work and WAL for nothing, so this grows quickly."""
    return min(5.0 * 6.0 ** min(earlier_misses, 4), 3600.0)


def backoff(failures: int, *, first: float, longest: float) -> float:
    return min(first * 2.0 ** min(failures - 1, 30), longest)
