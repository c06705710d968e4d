"""The dashboard's overview, through the real server, with 1,000 operations and with 100,000."""

import statistics
from collections.abc import Iterator
from functools import partial
from urllib.request import ProxyHandler, build_opener

from benchmarks.harness import Figure, durable_cluster, interleaved, require, seconds
from tests.support import Cluster, Database
from tests.support.dashboard import TABLE, copy_first_operation, enqueue, start_web

FEW, MANY = 1000, 100_000
# Percentages, in the order in which they were queued.
MIXES = {
    "mostly finished": {"finished": 96, "cancelled": 1, "failed": 1, "queued": 2},
    "mostly unfinished": {"finished": 2, "cancelled": 1, "failed": 2, "paused": 5, "queued": 90},
}


def fetch(address: str) -> str:
    with build_opener(ProxyHandler({})).open(address) as response:
        return str(response.read().decode())


def typical(address: str, times: int = 15) -> float:
    return statistics.median(seconds(partial(fetch, address)) for _ in range(times)) * 1000


def filled(cluster: Cluster, count: int, mix: dict[str, int]) -> Database:
    db = cluster.database()
    db.execute(TABLE)
    enqueue(db, "first")
    copy_first_operation(db, **{status: count * percent // 100 for status, percent in mix.items()})
    db.execute("ANALYZE")
    return db


def measure() -> Iterator[Figure]:
    with durable_cluster() as cluster:
        for name, mix in MIXES.items():
            with filled(cluster, FEW, mix) as few, filled(cluster, MANY, mix) as many:
                small, large = start_web(few)[1], start_web(many)[1]
                middle = f"{large}databases/main?after={max(mix, key=mix.__getitem__)}-{MANY // 2}"
                for address, rows in ((small, 23), (large, 23), (middle, 50)):
                    require(fetch(address).count('<tr id="operation-') == rows, f"{rows} rows at {address}")
                require(
                    f" {MANY}.0\n" in fetch(f"{large}metrics"), "a batch for each operation in the metrics"
                )
                addresses = {"few": small, "many": large, "middle": middle}
                took = interleaved({way: partial(typical, address) for way, address in addresses.items()})
                yield Figure(
                    f"overview of {MANY:,} operations against {FEW:,}, {name}",
                    took["many"] / took["few"],
                    "times",
                    at_most=2,
                    note=f"{took['many']:.0f} ms against {took['few']:.0f} ms",
                )
                yield Figure(f"a page from the middle of {MANY:,}, {name}", took["middle"], "ms")
                # Only the oldest operation has this name, so the search reads them all.
                search = f"{large}databases/main?search=first"
                require(fetch(search).count('<tr id="operation-') == 1, f"one row at {search}")
                yield Figure(f"a search of {MANY:,}, {name}", typical(search, 5), "ms", at_most=1000)
                yield Figure(f"a scrape of {MANY:,}, {name}", typical(f"{large}metrics", 3), "ms")
