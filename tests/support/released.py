"""Earlier releases of bgops, taken from git history."""

import io
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

from tests.support import commands
from tests.support.commands import Process
from tests.support.database import Database

# By the revision of their schema.
COMMITS = {"0001": "efb0793", "0002": "bfe7a57"}
_ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Release:
    folder: Path
    revision: str

    @classmethod
    def extract(cls, folder: Path, revision: str) -> "Release":
        """Raises OSError without git, and CalledProcessError in a clone that lacks the commit."""
        command = ["git", "-C", _ROOT, "archive", COMMITS[revision], "bgops", "migrations", "sql"]
        archive = subprocess.run(command, capture_output=True, check=True).stdout
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            for member in filter(tarfile.TarInfo.isfile, files):
                (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
                (folder / member.name).write_bytes(files.extractfile(member).read())
        return cls(folder, revision)

    def environment(self, db: Database) -> dict[str, str]:
        return {"PYTHONPATH": f"{self.folder}:{db.folder}"}

    def bgops(self, db: Database, *args: object) -> subprocess.CompletedProcess[str]:
        return db.bgops(*args, env=self.environment(db), fork=False)

    def ok(self, db: Database, *args: object) -> str:
        return db.ok(*args, env=self.environment(db), fork=False)

    def start(self, db: Database, *args: object) -> Process:
        return db.start(*args, env=self.environment(db), fork=False)

    def python(self, db: Database, script: str) -> str:
        """Runs a script that imports this release, with the database's URL in `URL`."""
        check = f"import bgops; assert bgops.__file__.startswith({str(self.folder)!r}); URL = {db.url!r}"
        done = subprocess.run(
            [sys.executable, "-c", f"{check}\n{script}"],
            cwd=db.folder,
            env=commands.environment(self.environment(db)),
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()
