"""The project access example does what its README says."""

import re
import shutil

from tests.support.pages import EXAMPLES, blocks, output_of

EXAMPLE = EXAMPLES / "project_access"
ACCESS = """
    SELECT u.name, p.name, level::text
    FROM project_access JOIN users u ON u.id = user_id JOIN projects p ON p.id = project_id ORDER BY 1, 2"""


def test_the_readmes_commands_give_the_readmes_table(bare_db):
    shutil.copytree(EXAMPLE, bare_db.folder, dirs_exist_ok=True)
    readme = (EXAMPLE / "README.md").read_text()
    start, sweep = blocks(EXAMPLE / "README.md", "sh")
    promised = re.findall(r"^\| (\w+) \| (\w+) \| (\d+) \|", readme, re.MULTILINE)
    assert len(promised) == 4

    output_of(bare_db, start)
    assert bare_db.rows(ACCESS) == promised

    bare_db.execute("UPDATE project_access SET level = 50; INSERT INTO project_access VALUES (1, 2, 10)")
    output_of(bare_db, sweep)
    assert bare_db.rows(ACCESS) == promised
