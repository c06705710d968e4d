"""An operation's throughput, as SVG paths in a box of 100 by 100."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from bgops.store.overview import Sample

# Two slots may take their samples a moment apart, and a rate over that moment is noise.
_SHORTEST = 1.0


@dataclass(frozen=True)
class Chart:
    began: float
    ended: float
    top: float  # rows a second
    examined: str
    changed: str
    load: str | None  # the application's, on a scale of its own
    top_load: float


def throughput(samples: Sequence[Sample], *, until: float | None = None) -> Chart | None:
    if len(samples) < 2 or samples[-1].at <= samples[0].at:
        return None
    first, *middle, last = samples
    kept = [first]
    for sample in middle:
        if min(sample.at - kept[-1].at, last.at - sample.at) >= _SHORTEST:
            kept.append(sample)
    kept.append(last)
    if until is not None and until > last.at:
        kept.append(replace(last, at=until))
    length = kept[-1].at - first.at
    ends = [100 * (sample.at - first.at) / length for sample in kept[1:]]
    examined = [(b.rows_examined - a.rows_examined) / (b.at - a.at) for a, b in pairwise(kept)]
    changed = [(b.rows_changed - a.rows_changed) / (b.at - a.at) for a, b in pairwise(kept)]
    top = _round_up(max(*examined, *changed, 1))

    def path(rates: Sequence[float], top: float = top) -> str:
        steps = (f"V{100 - 100 * rate / top:.1f}H{end:.2f}" for rate, end in zip(rates, ends, strict=True))
        return f"M0 {100 - 100 * rates[0] / top:.1f}" + "".join(steps)

    # The sample that is taken when a slot is given up has no load.
    loads = [0.0]
    for sample in kept[1:]:
        loads.append(loads[-1] if sample.application_load is None else sample.application_load)
    top_load = _round_up(max(1, *loads))
    load = path(loads[1:], top_load) if any(loads) else None
    return Chart(first.at, kept[-1].at, top, path(examined), path(changed), load, top_load)


def _round_up(value: float) -> float:
    unit = 10.0 ** math.floor(math.log10(value))
    return next(step * unit for step in (1, 2, 3, 4, 6, 8, 10, 20) if step * unit >= value)
