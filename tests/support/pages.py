"""The commands in the manual and in the examples' READMEs, run as a reader's shell would run them."""

import os
import re
import subprocess
from pathlib import Path

from tests.support import commands
from tests.support.database import Database
from tests.support.servers import local_binaries

ROOT = Path(__file__).parent.parent.parent
EXAMPLES = ROOT / "examples"


def blocks(page: Path | str, language: str) -> list[str]:
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def shell(db: Database, script: str, folder: Path | None = None) -> subprocess.CompletedProcess[str]:
    """With this environment's `bgops` and `python`, a `psql`, and `DATABASE_URL`."""
    path = os.pathsep.join([str(commands.BGOPS.parent), str(local_binaries()), *os.get_exec_path()])
    # A git hook's variables would point an example's git at this project's repository.
    variables: dict[str, str | None] = dict.fromkeys(name for name in os.environ if name.startswith("GIT_"))
    variables |= {"DATABASE_URL": db.url, "PATH": path, "GIT_CONFIG_GLOBAL": os.devnull}
    return subprocess.run(
        ["sh", "-ec", script],
        cwd=folder or db.folder,
        env=commands.environment(variables),
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )


def output_of(db: Database, script: str, folder: Path | None = None) -> str:
    done = shell(db, script, folder)
    assert done.returncode == 0, done.stderr
    return done.stdout
