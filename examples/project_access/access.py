"""Who may do what in which project, kept in a table that a request can read with one index lookup."""

import psycopg

import bgops

# `:scope(project_id, NULL)` is true only when the refresh is for any project. So a user's refresh starts from
# that user's memberships, and a project's from the memberships of the groups above it.
EXPECTED = """
    WITH RECURSIVE above (id) AS (
        SELECT group_id FROM shares WHERE :scope(project_id, project_id)
        UNION
        SELECT parent_id FROM groups JOIN above USING (id)
    ), belonging (user_id, group_id, level) AS (
        SELECT user_id, group_id, level FROM members
        WHERE :scope(user_id, user_id)
          AND (:scope(project_id, NULL) OR group_id = ANY (ARRAY(SELECT id FROM above)))
        UNION
        SELECT b.user_id, g.id, b.level FROM belonging b JOIN groups g ON g.parent_id = b.group_id
    )
    SELECT user_id, project_id, max(least(level, max_level)) AS level
    FROM belonging JOIN shares USING (group_id)
    GROUP BY user_id, project_id
"""

access = bgops.Reconciler(
    "project_access", key=["user_id", "project_id"], sweep={"user_id": "users.id"}, expected=EXPECTED
)


def join(conn: psycopg.Connection, user: int, group: int, level: int) -> None:
    with conn.transaction():
        conn.execute("INSERT INTO members VALUES (%s, %s, %s)", [user, group, level])
        access.mark(conn, {"user_id": user})


def leave(conn: psycopg.Connection, user: int, group: int) -> None:
    with conn.transaction():
        conn.execute("DELETE FROM members WHERE user_id = %s AND group_id = %s", [user, group])
        access.mark(conn, {"user_id": user})


def share(conn: psycopg.Connection, project: int, group: int, max_level: int) -> None:
    """One mark and one refresh, however many members the group has."""
    with conn.transaction():
        conn.execute("INSERT INTO shares VALUES (%s, %s, %s)", [project, group, max_level])
        access.mark(conn, {"project_id": project})


def unshare(conn: psycopg.Connection, project: int, group: int) -> None:
    with conn.transaction():
        conn.execute("DELETE FROM shares WHERE project_id = %s AND group_id = %s", [project, group])
        access.mark(conn, {"project_id": project})
