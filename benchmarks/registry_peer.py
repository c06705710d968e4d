"""`registry_peer.py URL JOBS CONCURRENCY` has one procrastinate worker do that many jobs that do nothing."""

import asyncio
import json
import logging
import sys
import time
from pathlib import Path

import procrastinate


async def main(url: str, jobs: int, concurrency: int) -> None:
    # Its default of four connections would hold back this many jobs at once.
    connector = procrastinate.PsycopgConnector(conninfo=url, min_size=concurrency, max_size=concurrency)
    app, spans = procrastinate.App(connector=connector), []

    # An async task is its faster kind, as it needs no thread.
    @app.task(name="nothing")
    async def nothing(key: int) -> None:
        spans.append((key, time.monotonic(), time.monotonic()))

    async with app.open_async():
        await app.schema_manager.apply_schema_async()
        await nothing.batch_defer_async(*({"key": key} for key in range(1, jobs + 1)))
        await connector.execute_query_async("ANALYZE procrastinate_jobs")
        await app.run_worker_async(concurrency=concurrency, wait=False)
    Path("spans-peer").write_text(json.dumps(spans))


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    asyncio.run(main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])))
