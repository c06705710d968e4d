"""The project access example does what its README says."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.commands import environment

EXAMPLE = Path(__file__).parent.parent / "examples" / "project_access"
ACCESS = """
    SELECT u.name, p.name, level::text
    FROM project_access JOIN users u ON u.id = user_id JOIN projects p ON p.id = project_id ORDER BY 1, 2"""


def run(db, block):
    for program, *arguments in map(shlex.split, block.splitlines()):
        if program == "python":
            env = environment({"BGOPS_DATABASE_URL": db.url})
            subprocess.run([sys.executable, *arguments], cwd=db.folder, env=env, check=True)
        else:
            db.ok(*arguments)


def test_the_readmes_commands_give_the_readmes_table(bare_db):
    shutil.copytree(EXAMPLE, bare_db.folder, dirs_exist_ok=True)
    readme = (EXAMPLE / "README.md").read_text()
    start, sweep = re.findall(r"```sh\n(.*?)```", readme, re.DOTALL)
    promised = re.findall(r"^\| (\w+) \| (\w+) \| (\d+) \|", readme, re.MULTILINE)
    assert len(promised) == 4

    run(bare_db, start)
    assert bare_db.rows(ACCESS) == promised

    bare_db.execute("UPDATE project_access SET level = 50; INSERT INTO project_access VALUES (1, 2, 10)")
    run(bare_db, sweep)
    assert bare_db.rows(ACCESS) == promised
