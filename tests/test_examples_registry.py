"""The registry examples, run by the commands in their READMEs."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from tests.support import Database, commands

EXAMPLES = Path(__file__).parent.parent / "examples"


def shell(db: Database, script: str) -> str:
    path = os.pathsep.join([str(commands.BGOPS.parent), *os.get_exec_path()])
    # A git hook's variables would point the example's git at this project's repository.
    variables = dict.fromkeys(name for name in os.environ if name.startswith("GIT_"))
    variables |= {"BGOPS_DATABASE_URL": db.url, "PATH": path, "GIT_CONFIG_GLOBAL": os.devnull}
    done = subprocess.run(
        ["sh", "-ec", script],
        cwd=db.folder,
        env=commands.environment(variables),
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def follow_readme(db: Database, example: str) -> str:
    for module in (EXAMPLES / example).glob("*.py"):
        shutil.copy(module, db.folder)
    (script,) = re.findall(r"```sh\n(.*?)```", (EXAMPLES / example / "README.md").read_text(), re.DOTALL)
    return shell(db, script)


def test_git_repositories_are_mirrored_and_fetched_again_when_due(db: Database) -> None:
    output = follow_readme(db, "git_mirrors")
    assert "First commit" in output
    assert "1 synced, 1 failed" in output
    assert "does not appear to be a git repository" in db.value(
        "SELECT max(last_sync_failure) FROM mirror_registry"
    )
    db.execute("UPDATE mirror_registry SET last_synced_at = last_synced_at - interval '30 minutes'")
    script = "git -C project tag v1; bgops schedule --import mirrors; git --git-dir mirrored/1.git tag"
    assert shell(db, script) == "v1\n"


def test_a_damaged_copy_is_found_and_repaired_after_reverify(db: Database) -> None:
    assert follow_readme(db, "file_replica").endswith("\nsecond\n")
    assert (db.folder / "copies/a.txt").read_text() == "first\n"
    copied_again = "last_synced_at > (SELECT created_at FROM bgops.operations)"
    assert db.rows(f"SELECT id, verification_state, {copied_again} FROM file_registry ORDER BY id") == [
        ("a.txt", 2, False),
        ("notes/b.txt", 2, True),
    ]
