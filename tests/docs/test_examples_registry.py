"""The registry examples, run by the commands in their READMEs."""

import shutil

from tests.support import Database
from tests.support.fixtures.environment import missing
from tests.support.pages import EXAMPLES, blocks, output_of


def follow_readme(db: Database, example: str) -> str:
    for module in (EXAMPLES / example).glob("*.py"):
        shutil.copy(module, db.folder)
    (script,) = blocks(EXAMPLES / example / "README.md", "sh")
    return output_of(db, script)


def test_git_repositories_are_mirrored_and_fetched_again_when_due(db: Database) -> None:
    if shutil.which("git") is None:
        missing("git")
    output = follow_readme(db, "git_mirrors")
    assert "First commit" in output
    assert "1 synced, 1 failed" in output
    assert "does not appear to be a git repository" in db.value(
        "SELECT max(last_sync_failure) FROM mirror_registry"
    )
    db.execute("UPDATE mirror_registry SET last_synced_at = last_synced_at - interval '30 minutes'")
    script = "git -C project tag v1; bgops schedule --import mirrors; git --git-dir mirrored/1.git tag"
    assert output_of(db, script) == "v1\n"


def test_a_damaged_copy_is_found_and_repaired_after_reverify(db: Database) -> None:
    assert follow_readme(db, "file_replica").endswith("\nsecond\n")
    assert (db.folder / "copies/a.txt").read_text() == "first\n"
    copied_again = "last_synced_at > (SELECT created_at FROM bgops.operations)"
    assert db.rows(f"SELECT id, verification_state, {copied_again} FROM file_registry ORDER BY id") == [
        ("a.txt", 2, False),
        ("notes/b.txt", 2, True),
    ]
