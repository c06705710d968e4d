"""The SQL that undoes some saved rows of one table. In it, `s` is a saved row and `t` is the table's own."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from bgops.db.quoting import identifier, literal, name_parts
from bgops.db.session import Row
from bgops.db.values import as_text
from bgops.steps.saved_tables import DELETE, INSERT, UPDATE, SavedColumn, SavedTable
from bgops.undo.target import UndoTable

_EDITED = "it has been edited since"
_GONE = "it has been deleted since"
_LATER = "another change to the same row could not be undone"
_PAIRED = "a row that the same statement wrote together with it could not be undone"
_PARENT = "the row that it refers to through {} is gone, or could not be restored"
_CHILD = "a row refers to it through {}"


@dataclass(frozen=True)
class _Obstacle:
    condition: str
    reason: str | None
    follows: str = "false"  # whether it then comes from another conflict


@dataclass(eq=False)
class Segment:
    target: UndoTable
    statement: int
    prefix: str  # of the settings that hold its cells
    numbers: Sequence[int]
    force: bool
    # Gives the condition that a conflict has a hash, by which children refer to it.
    blocked: Callable[[str], str]
    # The same for rows that were saved after these, if a row can have been saved twice.
    later: Callable[[str], str] | None
    left_out: set[int] = field(default_factory=set)

    @property
    def saved(self) -> SavedTable:
        return self.target.saved

    @property
    def size(self) -> int:
        return len(self.numbers) - len(self.left_out)

    def rows(self, alias: str = "s") -> str:
        """Each array is in a subquery, so the planner expects few rows and looks each one up by index."""
        places = range(1, len(self.saved.cells) + 1)
        arrays = ", ".join(
            f"(SELECT current_setting({literal(self.prefix + str(n))})::text[])" for n in places
        )
        wanted = (
            f" WHERE number NOT IN (SELECT unnest({literal(sorted(self.left_out))}::bigint[]))"
            if self.left_out
            else ""
        )
        return (
            f"(SELECT * FROM unnest((SELECT current_setting({literal(self.prefix + '0')})::bigint[]), {arrays}) "
            f"AS cells (number, {', '.join(f'c{n}' for n in places)}){wanted}) AS {alias}"
        )

    def write(self, others: Sequence["Segment"]) -> str:
        saved, source = self.saved, self.target.source
        names = [column.name for column in saved.columns if column.name not in self.target.generated]
        if saved.verb == DELETE:
            return (
                f"INSERT INTO {saved.name} ({', '.join(map(identifier, names))}) OVERRIDING SYSTEM VALUE "
                f"SELECT {', '.join(map(self._value, names))} FROM {self.rows()}"
            )
        if saved.verb == UPDATE:
            assignments = ", ".join(f"{identifier(name)} = {self._restored(name)}" for name in names)
            guards = "".join(f" AND ({each.condition}) IS NOT TRUE" for each in self._obstacles(others))
            before = f" JOIN {source} o ON {self._same_key('o')}" if self.drift else ""
            return f"UPDATE {source} t SET {assignments} FROM {self.rows()}{before} WHERE {self._same_key()}{guards}"
        return f"DELETE FROM {source} t USING {self.rows()} WHERE {self._same_key()}"

    def lock(self) -> str:
        """Keeps the rows that are to be deleted from changing, and from getting children."""
        return (
            f"SELECT count(*) FROM (SELECT FROM {self.rows()} JOIN {self.target.source} t ON {self._same_key()} FOR "
            "UPDATE OF t) AS locked"
        )

    @property
    def drift(self) -> dict[str, str]:
        """For the RETURNING of `write`: by column, whether a trigger has changed what was to stay as it was."""
        return {
            c.name: f"NOT {self._was_changed(c)} AND {self._text('t', c)} IS DISTINCT FROM {self._text('o', c)}"
            for c in self.saved.columns
            if c.by_trigger and not c.is_time
        }

    def differences(self, *, except_the_present: bool) -> dict[str, str]:
        """By column, whether a row that has been written back is not as it was saved."""
        found = {}
        for column in self.saved.columns:
            terms = [f"{self._text('t', column)} IS DISTINCT FROM {self._cell(column.name)}"]
            if column.by_trigger:
                terms.append(self._was_changed(column))
            if column.is_trigger_timestamp:
                # A time that a trigger has cleared is data. Any other may be one that each edit sets.
                terms.append(f"{self._written(column)} IS NULL")
            elif column.is_time and except_the_present:
                terms.append(f"({_is_now(f't.{identifier(column.name)}', column)}) IS NOT TRUE")
            if column.name not in self.target.generated:
                found[column.name] = " AND ".join(terms)
        return found

    def comparing(self, differences: Mapping[str, str]) -> str:
        """A query for `differing`, which says of each of those conditions whether any row meets it."""
        conditions = ", ".join(f"bool_or({each})" for each in differences.values())
        joined = f"{self.rows()} LEFT JOIN {self.target.source} t ON {self._same_key()}"
        return f"SELECT ARRAY[{conditions}]::boolean[] AS differing FROM {joined}"

    def comparing_without_key(self) -> str:
        """Inserts the rows, and gives their `count` and whether any is `differing`."""
        columns = [column for column in self.saved.columns if column.name not in self.target.generated]
        written = ", ".join(
            self._text(identifier(name_parts(self.saved.name, "a table", (2,))[1]), c) for c in columns
        )
        saved = ", ".join(f'{self._cell(column.name)} COLLATE "C"' for column in columns)
        return (
            f"WITH written AS ({self.write(())} RETURNING {written}) SELECT (SELECT count(*) FROM written), "
            f"EXISTS (SELECT {saved} FROM {self.rows()} EXCEPT ALL TABLE written) AS differing"
        )

    def correcting(self, differences: Mapping[str, str]) -> str:
        assignments = ", ".join(
            f"{identifier(name)} = CASE WHEN {differs} THEN {self._value(name)} ELSE t.{identifier(name)} END"
            for name, differs in differences.items()
        )
        where = f"{self._same_key()} AND ({' OR '.join(differences.values())})"
        return f"UPDATE {self.target.source} t SET {assignments} FROM {self.rows()} WHERE {where}"

    def clearing(self, link: Row) -> str:
        """Deletes the children that this transaction has given these rows, which it has just inserted."""
        pairs = zip(link["columns"], link["referenced"], strict=True)
        same = " AND ".join(f"c.{identifier(own)} = {self._value(name)}" for own, name in pairs)
        return f"DELETE FROM {link['child']} c USING {self.rows()} WHERE {same} AND age(c.xmin) <= 0"

    def conflicts(self, others: Sequence["Segment"], otherwise: str | None = None) -> str:
        """A query for each row's number, key and hashes, why it cannot be undone if so, and whether another is why."""
        cases = [*self._obstacles(others)]
        joined = ""
        if self.saved.verb != DELETE:
            joined = f" LEFT JOIN {self.target.source} t ON {self._same_key()}"
            cases.insert(
                0, _Obstacle("t.ctid IS NULL", None if self.force and self.saved.verb != UPDATE else _GONE)
            )
        reasons = "".join(f"WHEN {each.condition} THEN {literal(each.reason)} " for each in cases)
        follows = "".join(f"WHEN {each.condition} THEN {each.follows} " for each in cases)
        reason = f"CASE {reasons}WHEN true THEN {literal(otherwise)} END"
        return self._naming(reason, f"CASE {follows}WHEN true THEN false END") + joined

    def edited(self, ignored: Collection[str]) -> str:
        """The same, for only the rows that have been edited in other columns than these."""
        reason = f"CASE WHEN {self._is_edited(ignored)} THEN {literal(_EDITED)} END"
        return f"{self._naming(reason)} JOIN {self.target.source} t ON {self._same_key()}"

    def all_conflicts(self, reason: str) -> str:
        return self._naming(literal(reason))

    def _naming(self, reason: str, follows: str = "false") -> str:
        key = ", ".join(f"s.c{place + 1}" for place in self.saved.key_places)
        incoming = [
            link for link in self.target.links if link["is_incoming"] and self._has(link["referenced"])
        ]
        hashes = [
            _reference_hash(link, [self._value(name) for name in link["referenced"]])
            for link in incoming
            if self.saved.verb == DELETE
        ]
        hashes += [self._own_hash()] if self.later and self.saved.key else []
        hashes += [] if self.saved.paired_by is None else [self._pair_hash()]
        blocks = f"ARRAY[{', '.join(hashes)}]" if hashes else "NULL"
        return f"SELECT s.number, ARRAY[{key}]::text[], {blocks}::text[], {reason}::text, {follows} FROM {self.rows()}"

    def _is_edited(self, ignored: Collection[str] = ()) -> str:
        saved, edits = self.saved, ["false"]
        for column in saved.columns:
            if column.name in (*self.target.generated, *ignored):
                continue
            terms = [f"{self._text('t', column)} IS DISTINCT FROM {self._written(column)}"]
            if column.by_trigger:
                terms.append(self._was_changed(column))
            if column.is_trigger_timestamp:
                terms.append(f"{self._written(column)} IS NULL")
            edits.append(" AND ".join(terms))
        if saved.verb == INSERT:
            edits += [_differs_from_filler(row) for row in self.target.added if row["name"] not in ignored]
        return " OR ".join(edits)

    def _obstacles(self, others: Sequence["Segment"]) -> Iterator[_Obstacle]:
        saved, source = self.saved, self.target.source
        restored = {column.name for column in saved.columns}
        if saved.verb == DELETE:
            for index in self.target.unique:
                same = " AND ".join(
                    f"{c.reference('t')} {c.operators[2]} {self._value(c.name)}" for c in index.columns
                )
                yield _Obstacle(
                    _exists(f"{source} t WHERE {same}"),
                    f"another row has taken its ({', '.join(index.names)})",
                )
            for other in self.target.other_indexes:
                yield _Obstacle(
                    self._clashes(other), f"another row has taken its ({', '.join(other['expressions'])})"
                )
        elif not self.force:
            yield _Obstacle(self._is_edited(), _EDITED)
        if self.later and saved.key:
            # What has the key now may be a stranger, or hold this step's value only by chance.
            yield _Obstacle(self.later(self._own_hash()), _LATER, "true")
        for link in self.target.links:
            is_set = (
                restored & set(link["columns"])
                if saved.verb == UPDATE
                else saved.verb == DELETE and self._has(link["columns"])
            )
            if link["is_outgoing"] and is_set:
                values = [self._value(name) for name in link["columns"]]
                follows = self.blocked(_reference_hash(link, values))
                yield _Obstacle(self._lacks_parent(link, others), _PARENT.format(link["name"]), follows)
            is_changed = (
                saved.verb == UPDATE and link.get("acts_on_update") and restored & set(link["referenced"])
            )
            if link["is_incoming"] and "child" in link and (is_changed or saved.verb not in (DELETE, UPDATE)):
                yield _Obstacle(self._has_child(link, others), _CHILD.format(link["name"]))
        if saved.paired_by is not None:
            yield _Obstacle(self.blocked(self._pair_hash()), _PAIRED, "true")

    def _clashes(self, index: Row) -> str:
        """The index's SQL has bare column names. One query takes them for the saved row's, one for the table's."""
        row = ", ".join(
            f"{self._value(column.name)} AS {identifier(column.name)}" for column in self.saved.columns
        )
        values = ", ".join(f"({each}) AS bgops_{n}" for n, each in enumerate(index["expressions"]))
        same = " AND ".join(
            f"(({each}) {operator} bgops_{n}"
            + (f" OR ({each}) IS NULL AND bgops_{n} IS NULL)" if index["nulls_are_equal"] else ")")
            for n, (each, operator) in enumerate(zip(index["expressions"], index["operators"], strict=True))
        )
        taken = _exists(f"{self.target.source} t WHERE ({index['predicate']}) AND {same}")
        return _exists(
            f"(SELECT {values} FROM (SELECT {row}) AS r WHERE {index['predicate']}) AS r WHERE {taken}"
        )

    def _pair_hash(self) -> str:
        shared = [self._cell(name) for name in self.saved.paired_by or () if self._has([name])]
        return _hash(f"statement {self.statement}", ["true", *shared])

    def _text(self, alias: str, column: SavedColumn) -> str:
        return self.saved.text(f"{alias}.{identifier(column.name)}", column)

    def _written(self, column: SavedColumn) -> str:
        """The cell with what the operation left in the column."""
        return f"s.c{len(self.saved.cells) - len(self.saved.columns) + self.saved.columns.index(column) + 1}"

    def _was_changed(self, column: SavedColumn) -> str:
        return f"({self._cell(column.name)} IS DISTINCT FROM {self._written(column)})"

    def _restored(self, name: str) -> str:
        """What an UPDATE assigns. A column that only triggers set is put back only where they changed it."""
        column = next(each for each in self.saved.columns if each.name == name)
        if not column.by_trigger:
            return self._value(name)
        is_due = self._was_changed(column)
        if column.is_time:
            is_due += f" AND {self._text('t', column)} IS NOT DISTINCT FROM {self._written(column)}"
        return f"CASE WHEN {is_due} THEN {self._value(name)} ELSE t.{identifier(name)} END"

    def _lacks_parent(self, link: Row, others: Sequence["Segment"]) -> str:
        values = [self._value(name) for name in link["columns"]]
        lacking = self.blocked(_reference_hash(link, values))
        if link.get("can_read_parent"):
            same = _refers(link, [f"p.{identifier(name)}" for name in link["referenced"]], values)
            found = [_exists(f"{link['parent']} p WHERE {same}")]
            found += [
                f"({', '.join(values)}) IN (SELECT {', '.join(other._value(n, 'o') for n in link['referenced'])} "
                f"FROM {other.rows('o')})"
                for other in others
                if other.saved.name == link["parent"] and other.saved.verb == DELETE
            ]
            lacking += f" OR ({' OR '.join(found)}) IS NOT TRUE"
        return f"num_nulls({', '.join(values)}) = 0 AND ({lacking})"

    def _has_child(self, link: Row, others: Sequence["Segment"]) -> str:
        parents = [f"t.{identifier(name)}" for name in link["referenced"]]
        terms = [_refers(link, parents, [f"c.{identifier(name)}" for name in link["columns"]])]
        terms += [
            f"({', '.join(f'c.{identifier(c.name)}' for c in other.saved.key)}) NOT IN "
            f"(SELECT {', '.join(other._value(c.name, 'o') for c in other.saved.key)} FROM {other.rows('o')})"
            for other in others
            if other.saved.name == link["child"] and other.saved.verb not in (DELETE, UPDATE)
        ]
        return _exists(f"{link['child']} c WHERE {' AND '.join(terms)}")

    def _own_hash(self) -> str:
        key = sorted(self.saved.key, key=lambda column: column.name)
        return _hash(f"row of {self.saved.name}", [_canonical(self._value(c.name), c.type) for c in key])

    def _has(self, names: Collection[str]) -> bool:
        return {column.name for column in self.saved.cells} >= set(names)

    def _cell(self, name: str, alias: str = "s") -> str:
        return f"{alias}.c{[column.name for column in self.saved.cells].index(name) + 1}"

    def _value(self, name: str, alias: str = "s") -> str:
        """What the column holds once the row is undone."""
        column = next((column for column in self.saved.cells if column.name == name), None)
        return f"{self._cell(name, alias)}::{column.type}" if column else f"t.{identifier(name)}"

    def _same_key(self, alias: str = "t") -> str:
        return " AND ".join(
            f"{alias}.{identifier(c.name)} {c.equals} {self._value(c.name)}" for c in self.saved.key
        )


def _refers(link: Row, parent: Sequence[str], child: Sequence[str]) -> str:
    """The last columns of a PERIOD key are ranges that overlap."""
    operators = ["="] * (len(parent) - 1) + ["&&" if link.get("is_period") else "="]
    return " AND ".join(map(" ".join, zip(parent, operators, child, strict=True)))


def _is_now(value: str, column: SavedColumn) -> str:
    """Whether it is the present time, in the session's zone or in UTC."""
    if column.type == "date":
        return f"{value} IN (current_date, (now() AT TIME ZONE 'UTC')::date)"
    recently = "BETWEEN now() - interval '1 second' AND clock_timestamp() + interval '1 second'"
    return f"{value} {recently} OR {value} AT TIME ZONE 'UTC' {recently}"


def _differs_from_filler(column: Row) -> str:
    """Whether a column that was added since has been edited. One whose rows each got their own value may have been."""
    if column["filler"] is None or "nextval(" in column["filler"]:
        return "true"
    own, filler = f"t.{identifier(column['name'])}", f"CAST({column['filler']} AS {column['type']})"
    return f"{as_text(own)} IS DISTINCT FROM {as_text(filler)}"


def _exists(rows: str) -> str:
    """OFFSET keeps the planner from hashing the whole table."""
    return f"EXISTS (SELECT FROM {rows} OFFSET 0)"


def _reference_hash(link: Row, values: Sequence[str]) -> str:
    """The same for a parent's key and for a child's reference to it, whose types can differ."""
    if types := link.get("types"):
        values = [_canonical(f"{value}::{name}", name) for value, name in zip(values, types, strict=True)]
    return _hash(f"{link['parent']} ({', '.join(link['referenced'])})", values)


def _canonical(value: str, type_name: str) -> str:
    """Equal values of these types can print differently."""
    if type_name.startswith("numeric"):
        return f"trim_scale({value})"
    return f"lower({value}::text)" if type_name.endswith("citext") else value


def _hash(subject: str, values: Sequence[str]) -> str:
    return f"encode(sha256(textsend(ROW({literal(subject)}::text, {', '.join(values)})::text)), 'base64')"
