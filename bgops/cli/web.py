"""`bgops web` and `metrics`."""

import os
import signal
from importlib.util import find_spec

import click

from bgops.cli import output, startup
from bgops.cli.arguments import Target, connecting
from bgops.errors import Error, Refused


@click.command()
@click.option(
    "--host",
    default="127.0.0.1",
    metavar="ADDRESS",
    help="The address to listen on. Any but loopback needs a token in BGOPS_WEB_TOKEN. [127.0.0.1]",
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8080,
    metavar="N",
    help="The port, or 0 for any free one. [8080]",
)
@click.option("--controls", is_flag=True, help="Add buttons to pause, resume, cancel and retry.")
@connecting
def web(target: Target, host: str, port: int, controls: bool) -> int:
    """Serve the dashboard, and Prometheus metrics at /metrics."""
    if not all(map(find_spec, ("flask", "waitress"))):
        raise Refused("the dashboard needs the web extra; run: pip install 'bgops[web]'")
    from bgops.web.server import serve

    startup.resume_gc()
    stopped_by = serve(
        target.every(),
        host.strip("[]"),
        port,
        controls=controls,
        token=os.environ.get("BGOPS_WEB_TOKEN", "").strip() or None,
        on_listening=output.say,
    )
    return output.INTERRUPTED if stopped_by == signal.SIGINT else 0


@click.command()
@connecting
def metrics(target: Target) -> int:
    """Print Prometheus metrics for every database. One that cannot be read has bgops_up 0."""
    from bgops.api.status import Watcher
    from bgops.web.metrics import read, text

    answers = Watcher().read(target.every(), read)
    output.say(text(answers).removesuffix("\n"))
    errors = {name: answer for name, answer in answers.items() if isinstance(answer, Error)}
    for name, error in errors.items():
        output.complain(f"{name}: {error}")
    return max(map(output.exit_code, errors.values()), default=0)


COMMANDS = [web, metrics]
