"""PostgreSQL reads `t.total` as `total(t)` if there is no such column. The checks must see that as a call."""

from bgops.db.session import Session
from bgops.statement import tree
from bgops.statement.locate import Located


def spelled_out(session: Session, located: Located) -> Located:
    source, root = located.shape.source, located.shape.root
    qualified = [each for each in root.find("ColumnRef") if len(each.fields) == 2]
    if not qualified:
        return located
    tables = tree.tables(root)
    functions = session.rows(
        "catalog.functions_like_columns",
        tables=[tree.sql_name(each) for each in tables],
        aliases=[tree.visible_name(each) for each in tables],
        names=sorted({each.words("fields")[1] for each in qualified}),
    )
    calls = [[row["alias"], row["name"]] for row in functions]
    edits = [
        ((at, at + 3), f"{source.text(at + 2, at + 3)}({source.text(at, at + 1)})")
        for at in (source.place(each) for each in qualified if each.words("fields") in calls)
    ]
    return located.edited(edits) if edits else located
