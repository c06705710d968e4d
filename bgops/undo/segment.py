"""The SQL that undoes some saved rows of one table. In it, `s` is a saved row and `t` is the table's own."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from bgops.db.quoting import identifier, literal
from bgops.db.session import Row
from bgops.steps.saved_tables import DELETE, UPDATE, SavedTable
from bgops.undo.target import Target

_EDITED = "it has been edited since"
_GONE = "it has been deleted since"
_LATER = "a later change to the same row could not be undone"
_PARENT = "the row that it refers to through {} is gone, or could not be restored"
_CHILD = "a row refers to it through {}"


@dataclass
class Segment:
    saved: SavedTable
    target: Target
    prefix: str  # of the settings that hold its cells
    numbers: Sequence[int]
    force: bool
    blocked: str  # a query for the hashes by which children refer to a conflict
    later: str | None  # the same for rows that were saved after these, if a row can have been saved twice
    left_out: set[int] = field(default_factory=set)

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
            assignments = ", ".join(f"{identifier(name)} = {self._value(name)}" for name in names)
            guards = "".join(f" AND ({condition}) IS NOT TRUE" for condition, _ in self._obstacles(others))
            return f"UPDATE {source} t SET {assignments} FROM {self.rows()} WHERE {self._same_key()}{guards}"
        return f"DELETE FROM {source} t USING {self.rows()} WHERE {self._same_key()}"

    def lock(self) -> str:
        """Keeps the rows that are to be deleted from changing, and from getting children."""
        return (
            f"SELECT count(*) FROM (SELECT FROM {self.rows()} JOIN {self.target.source} t ON {self._same_key()} FOR "
            "UPDATE OF t) AS locked"
        )

    def conflicts(self, others: Sequence["Segment"], otherwise: str | None = None) -> str:
        """A query for each row's number, key, hashes, and the reason for which it cannot be undone, if any."""
        cases = [*self._obstacles(others)]
        joined = ""
        if self.saved.verb != DELETE:
            joined = f" LEFT JOIN {self.target.source} t ON {self._same_key()}"
            cases.insert(0, ("t.ctid IS NULL", None if self.force and self.saved.verb != UPDATE else _GONE))
        whens = "".join(f"WHEN {condition} THEN {literal(reason)} " for condition, reason in cases)
        return f"{self._naming(f'CASE {whens}WHEN true THEN {literal(otherwise)} END')}{joined}"

    def all_conflicts(self, reason: str) -> str:
        return self._naming(literal(reason))

    def _naming(self, reason: str) -> str:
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
        blocks = f"ARRAY[{', '.join(hashes)}]" if hashes else "NULL"
        return f"SELECT s.number, ARRAY[{key}]::text[], {blocks}::text[], {reason}::text FROM {self.rows()}"

    def _obstacles(self, others: Sequence["Segment"]) -> Iterator[tuple[str, str | None]]:
        """Conditions under which a row is a conflict, each with its reason."""
        saved = self.saved
        restored = {column.name for column in saved.columns}
        if saved.verb == DELETE:
            for index in self.target.unique:
                same = " AND ".join(
                    f"{c.reference('t')} {c.operators[2]} {self._value(c.name)}" for c in index.columns
                )
                yield (
                    _exists(f"{self.target.source} t WHERE {same}"),
                    f"another row has taken its ({', '.join(index.names)})",
                )
        elif not self.force:
            written = enumerate(saved.columns, len(saved.cells) - len(saved.columns) + 1)
            edits = (
                f"{saved.text(f't.{identifier(column.name)}', column)} IS DISTINCT FROM s.c{place}"
                for place, column in written
                if column.name not in self.target.generated
            )
            filled = (
                f"num_nonnulls(t.{identifier(name)}) = 1"
                for name in self.target.added
                if saved.verb != UPDATE
            )
            yield " OR ".join([*edits, *filled]), _EDITED
        if self.later and saved.key:
            # What has the key now may be a stranger, or hold this step's value only by chance.
            yield f"EXISTS ({self.later}) AND {self._own_hash()} IN ({self.later})", _LATER
        for link in self.target.links:
            is_set = (
                restored & set(link["columns"])
                if saved.verb == UPDATE
                else saved.verb == DELETE and self._has(link["columns"])
            )
            if link["is_outgoing"] and is_set:
                yield self._lacks_parent(link, others), _PARENT.format(link["name"])
            is_changed = (
                saved.verb == UPDATE and link.get("acts_on_update") and restored & set(link["referenced"])
            )
            if link["is_incoming"] and "child" in link and (is_changed or saved.verb not in (DELETE, UPDATE)):
                yield self._has_child(link, others), _CHILD.format(link["name"])

    def _lacks_parent(self, link: Row, others: Sequence["Segment"]) -> str:
        values = [self._value(name) for name in link["columns"]]
        lacking = f"{_reference_hash(link, values)} IN ({self.blocked})"
        if link.get("can_read_parent"):
            same = " AND ".join(
                f"p.{identifier(name)} = {value}"
                for name, value in zip(link["referenced"], values, strict=True)
            )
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
        pairs = zip(link["columns"], link["referenced"], strict=True)
        terms = [f"c.{identifier(own)} = t.{identifier(name)}" for own, name in pairs]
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

    def _same_key(self) -> str:
        return " AND ".join(
            f"t.{identifier(c.name)} {c.equals} {self._value(c.name)}" for c in self.saved.key
        )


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
