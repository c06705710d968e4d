"""`bgops plan`."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from bgops.cli import output
from bgops.cli.arguments import Target, connect, connecting_to_several, json_flag
from bgops.cli.help import GroupedCommand
from bgops.cli.work import read_work, work_options
from bgops.config import Database
from bgops.options import Options
from bgops.text import one_line, plural

if TYPE_CHECKING:
    from bgops.dry_run.findings import Branch
    from bgops.planning.plan import Plan
    from bgops.planning.requests import Request, Script

_MOST_LINES, _MOST_CHARACTERS = 8, 1200
_COUNTING_SECONDS = 5.0


@dataclass(frozen=True)
class _Details:
    plan: "Plan"
    explained: list[str]
    matching: int | None
    outline: Sequence["Branch"]
    possible_links: list[str]


@dataclass(frozen=True)
class _Look:
    database: Database
    plans: list["Plan"]
    details: list[_Details]  # with --schemas, only of the first schema's steps
    warnings: list[str]


@click.command(cls=GroupedCommand)
@work_options
@click.option(
    "--explain", "in_full", is_flag=True, help="Print every warning and table, and long SQL in full."
)
@json_flag
@connecting_to_several
def plan(target: Target, in_full: bool, as_json: bool, **given: Any) -> None:
    """Show how a statement or a file would be run, without changing anything."""
    request, options, databases = read_work(target, given)
    looks = []
    for one, database in zip(target.each(), databases, strict=True):
        with target.naming(one):
            looks.append(_look(request, options, database))
    if as_json:
        found = [_as_json(look) for look in looks]
        output.say_json(found if target.several else found[0])
    else:
        sections = (_sections(look, in_full=in_full, qualified=bool(target.several)) for look in looks)
        output.say("\n\n".join(section for each in sections for section in each if section))


def _look(request: "Request | Script", options: Options, database: Database) -> _Look:
    from bgops.cli.locks import retry_while_locked
    from bgops.planning import parts, scripts
    from bgops.planning import plan as planning

    with connect(database, installed=False) as connection:

        def look() -> _Look:
            shared, found = planning.enter(connection, options), parts.of(connection, request, options)
            plans, details = (
                scripts.make_all(connection, found, shared, options, database, may_lock=False),
                [],
            )
            for made in plans:
                if made.schema == found[0].schema:
                    with made.part.entered(connection, shared):
                        explained, matching = (
                            planning.explain(connection, made),
                            planning.matching_rows(connection, made),
                        )
                        details.append(
                            _Details(
                                made,
                                explained,
                                matching,
                                made.compiled.outline(_COUNTING_SECONDS),
                                made.compiled.possible_links(),
                            )
                        )
            return _Look(database, plans, details, planning.warnings_of(plans))

        return retry_while_locked(connection, look, only_looks=True)


def _as_json(look: _Look) -> dict[str, Any]:
    """With several steps, the details are the first one's."""
    first, made = look.details[0], look.plans[0]
    compiled, span = made.compiled, made.compiled.span
    steps = [
        {
            "statement": each.step.text,
            "line": each.line,
            "kind": each.step.shown_kind,
            "table": each.table.label or None,
            "method": each.step.method,
            "estimated_rows": each.rows,
        }
        for each in look.plans
    ]
    return {
        "database": look.database.name,
        "table": made.table.label or None,
        "method": made.step.method
        if all(each.step.method == made.step.method for each in look.plans)
        else None,
        "reason": made.step.method and made.compiled.reason,
        "key": compiled.key,
        "index": compiled.index,
        "bounds": span and {"first": span.low, "last": span.high},
        "estimated_rows": sum(each.rows for each in look.plans),
        "estimated_matches": first.matching,
        "estimated_batches": sum(each.batches for each in look.plans),
        "staging_sql": made.listing,
        "batch_sql": made.first_batch,
        "explain": first.explained,
        "tree": [dataclasses.asdict(branch) for each in look.details for branch in each.outline],
        "possible_links": [link for each in look.details for link in each.possible_links],
        "steps": steps if len(steps) > 1 or made.lines else [],
        "warnings": look.warnings,
    }


def _sections(look: _Look, *, in_full: bool, qualified: bool) -> Iterator[str]:
    yield output.facts([("Database", qualified and look.database.name)])
    if any(each.lines for each in look.plans):
        yield _file(look)
    else:
        yield from _statements(look, in_full=in_full)
    warnings = look.warnings if in_full else output.first_warnings(look.warnings, "--explain")
    yield output.facts(("Warning", warning) for warning in warnings)


def _statements(look: _Look, *, in_full: bool) -> Iterator[str]:
    if len(look.plans) > 1:
        steps = (
            [
                str(number),
                each.table.label,
                each.step.method or "",
                f"{each.rows:,}",
                one_line(each.step.text, 80),
            ]
            for number, each in enumerate(look.plans, 1)
        )
        yield output.table(["STEP", "TABLE", "METHOD", "ROWS", "STATEMENT"], steps, right=(0, 3))
    for number, details in enumerate(look.details, 1):
        yield output.facts([("Step", len(look.plans) > 1 and number), *_summary(details)])
        shown = details.outline if in_full else _without_empty_branches(details.outline)
        hidden = len(details.outline) - len(shown)
        yield _tree(shown) + (
            f"\nand {plural(hidden, 'link')} with no rows, which --explain shows" if hidden else ""
        )
        if links := details.possible_links:
            hint = "These columns look like links, but have no foreign key. --follow would delete their rows too:"
            yield output.facts([("Links", "\n".join([hint, *links]))])
        if in_full or (len(look.plans) == 1 and not details.plan.compiled.is_cascade):
            yield output.facts(
                (label, value if in_full else _shortened(value)) for label, value in _workings(details)
            )


def _file(look: _Look) -> str:
    rows = (
        [str(line.number), line.how, line.lock, ", ".join(line.breaks) or "no", one_line(line.text, 60)]
        for each in look.plans
        if each.schema == look.plans[0].schema
        for line in each.lines
    )
    return output.table(["LINE", "HOW IT RUNS", "LOCK", "BREAKS OLD CODE", "STATEMENT"], rows, right=(0,))


def _summary(details: _Details) -> list[tuple[str, object]]:
    from bgops.planning.plan import TYPICAL_BATCH

    made, matching = details.plan, details.matching
    if details.outline and made.compiled.is_cascade:
        rows = sum(each.rows or 0 for each in details.outline if each.action != "block")
        made = dataclasses.replace(made, compiled=dataclasses.replace(made.compiled, rows=rows))
    size = made.pacing.batch_size
    sized = f"{size:,} rows" if size else f"{TYPICAL_BATCH:,} rows (the size is adjusted as it runs)"
    matches = (
        "" if matching is None or made.listing else f", of which about {min(matching, made.rows):,} match"
    )
    return [
        ("Table", made.table.label),
        ("Method", f"{made.step.method}, because {made.compiled.reason}"),
        ("Reads", made.compiled.reads),
        (
            "Rows",
            made.has_rows and f"about {made.rows:,} to {'stage' if made.listing else 'examine'}{matches}",
        ),
        ("Batches", made.has_rows and f"about {made.batches:,} of {sized}"),
    ]


def _without_empty_branches(outline: Sequence["Branch"]) -> list["Branch"]:
    """A branch with no rows stays if something under it has some.
    A table that is drawn again has no count of its own."""
    empty = {each.table for each in outline if each.is_counted and not each.rows and each.action == "delete"}
    kept: list[Branch] = []
    for branch in reversed(outline):
        is_empty = branch.table in empty
        if branch.rows is not None:
            is_empty = branch.is_counted and not branch.rows
        if not is_empty or not branch.depth or (kept and kept[0].depth > branch.depth):
            kept.insert(0, branch)
    return kept


def _tree(outline: Sequence["Branch"]) -> str:
    def row(branch: "Branch") -> list[str]:
        rows = "" if branch.rows is None else f"{'' if branch.is_counted else '~'}{branch.rows:,}"
        action = branch.action
        if action == "block":
            action = "would block" if branch.rows and branch.is_counted else "no action"
        link = f"{branch.link} ({', '.join(branch.columns)})" if branch.link else ""
        indexed = {None: "", True: "yes", False: "no"}[branch.indexed]
        return [
            f"{'| ' * (branch.depth - 1)}+ {branch.table}" if branch.depth else branch.table,
            action,
            rows,
            indexed,
            link,
        ]

    return (
        output.table(["TABLE", "ACTION", "ROWS", "INDEXED", "LINK"], map(row, outline), right=(2,))
        if outline
        else ""
    )


def _workings(details: _Details) -> list[tuple[str, str]]:
    from bgops.db.keys import format_key

    made = details.plan
    compiled, span = made.compiled, made.compiled.span
    bounds = f"{format_key(span.low)} to {format_key(span.high)}" if span else "none: no row is in range"
    return [
        ("Key", f"{format_key(compiled.key)}, by the index {compiled.index}" if compiled.index else ""),
        ("Bounds", "" if made.listing else bounds),
        ("Narrowed by", " AND ".join(compiled.narrowed_by)),
        ("Staging SQL", made.listing or ""),
        ("Batch SQL", ";\n".join(text.strip() for text in made.first_batch)),
        ("EXPLAIN", "\n".join(details.explained)),
    ]


def _shortened(text: str) -> str:
    short = "\n".join(text[:_MOST_CHARACTERS].splitlines()[:_MOST_LINES])
    return text if short == text else f"{short}\n... (--explain shows the rest)"


COMMANDS = [plan]
