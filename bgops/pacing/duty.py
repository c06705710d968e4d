"""Decides how much of the time a database's operations may work. Everything here is a pure function.

The application's load is the number of its sessions that have a statement under way. For the same
traffic, that grows in step with its latency, whether the cause is CPU, disk or locks. The load in bgops's pauses says
what is normal, and whatever exceeds that is taken to be bgops's doing.

A server with no CPU to spare needs a second signal. There the application is slowed without any more sessions being
under way, or tips over so suddenly that finding the limit by trial would be the harm. So the duty cycle also has a
ceiling while bgops's own backend has to wait for a CPU, and a lower one if the application is never at rest.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

FLOOR = 0.05
# Where the load cannot be read, the server is taken to be busy.
WHEN_BLIND = 0.25
WINDOW = 0.25  # seconds between decisions

# The load may exceed what is normal by this share of it, counting this much of a session on top.
_TOLERANCE, _SLACK = 0.7, 0.5
_FALL, _RISE = 0.7, 2.0  # the factor for each window, and for each second
_QUIET = 0.25  # with a lower load, a crowded CPU is not the application's
_CROWDED = 0.05  # the share of its time for which a backend waits for a CPU
# On a crowded server, the ceiling goes from the first to the second with the share of time that the application rests.
_SATURATED, _CEILING = 0.1, 0.3
_RESTLESS, _RESTFUL = 0.05, 0.25
_QUICK, _SLOW = 0.6, 4.0  # the seconds over which readings are averaged


@dataclass(frozen=True)
class Duty:
    # Of the time for which a batch may run. Once it would reach 1, all slots work freely.
    share: float = math.inf
    load: float = 0.0
    normal: float = 0.0
    crowding: float = 0.0
    rest: float = 0.12  # the share of the pauses in which the application had nothing under way


@dataclass(frozen=True)
class Samples:
    seconds: float
    working: Sequence[int] = ()  # the load during a batch, or just after it
    pausing: Sequence[int] = ()
    crowding: Sequence[float] = ()  # the share of a few milliseconds for which a backend waited for a CPU


def decide(duty: Duty, samples: Samples) -> Duty:
    if not samples.working and not samples.pausing:
        return duty
    share = min(duty.share, 1)
    seen = _load(samples, share)
    known = _learn(duty, samples, seen, share)
    if seen > 2 * _limit(known) and share > _CEILING:
        # Until that has been measured, a sudden load is taken to crowd the CPU.
        share, known = (
            _CEILING,
            replace(known, load=max(known.load, _QUIET), crowding=max(known.crowding, 2 * _CROWDED)),
        )
    else:
        share *= _FALL if known.load > _limit(known) else _RISE**samples.seconds
    if known.load >= _QUIET and known.crowding >= _CROWDED:
        share = min(
            share,
            _SATURATED
            + (_CEILING - _SATURATED) * min(max(known.rest - _RESTLESS, 0) / (_RESTFUL - _RESTLESS), 1),
        )
    return replace(known, share=max(share, FLOOR) if share < 1 else math.inf)


def is_urgent(duty: Duty, working: Sequence[int]) -> bool:
    """Whether a few samples already show so much more load that the decision should not wait for its window."""
    return (
        duty.share > _CEILING and len(working) > 1 and sum(working) >= 4 and fmean(working) > 2 * _limit(duty)
    )


def _load(samples: Samples, share: float) -> float:
    if samples.working and samples.pausing:
        return share * fmean(samples.working) + (1 - share) * fmean(samples.pausing)
    return fmean(samples.working or samples.pausing)


def _limit(duty: Duty) -> float:
    return duty.normal + _TOLERANCE * (duty.normal + _SLACK)


def _learn(duty: Duty, samples: Samples, seen: float, share: float) -> Duty:
    def toward(value: float, target: float, memory: float) -> float:
        return target + (value - target) * math.exp(-samples.seconds / memory)

    load, normal, rest, crowding = toward(duty.load, seen, _QUICK), duty.normal, duty.rest, duty.crowding
    # At a higher duty cycle, a pause is too short for the application's queue to drain.
    if samples.pausing and share <= _CEILING:
        is_new = normal < fmean(samples.pausing) / 2 and duty.crowding < _CROWDED
        normal = toward(
            normal, fmean(samples.pausing), _QUICK if is_new or share < _SATURATED * 2 else _SLOW / 2
        )
        rest = toward(rest, fmean(each == 0 for each in samples.pausing), _SLOW / 2)
    elif load < normal:
        normal = toward(normal, load, _SLOW)
    if samples.crowding or load < _QUIET:
        latest = fmean(samples.crowding or [0])
        crowding = toward(crowding, latest, _SLOW / 4 if latest > crowding else _SLOW)
    return Duty(duty.share, load, normal, crowding, rest)


def wants_crowding(duty: Duty) -> bool:
    """Measuring it takes a little CPU, which an idle server need not spend."""
    return duty.load >= _QUIET


def batch_seconds(share: float, fixed_cost: float) -> float:
    """The application queues for as long as a batch lasts, so they get shorter too.

    Where a COMMIT or a round trip is slow, very short batches would spend the whole duty cycle on that.
    """
    return math.inf if share == math.inf else max(0.03 * share, 0.01, 2 * fixed_cost)
