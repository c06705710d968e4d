"""The user's triggers and functions, and what their source text says that they may do.

A batch sees which tables they really write. It cannot see which columns, which trigger did it, or whether a function
has read a table that the batch reads too. The text answers that, and if it is unclear, the answer is "it may".
"""

import re
import shlex
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from bgops.db.session import Session

_NAME = r'(?:"(?:[^"]|"")+"|[\w$]+)'
_SCHEMA = rf"(?:{_NAME}\s*\.\s*)?"
_WRITTEN = re.compile(rf"\b(?:update|into|delete\s+from)\s+(?:only\s+)?{_SCHEMA}({_NAME})", re.IGNORECASE)
_ASSIGNED_TO_NEW = re.compile(
    rf"(?:^|;|\b(?:then|else|begin|loop)\b)\s*new\s*\.\s*({_NAME})[^;=]*=|\binto\b([^;]*)", re.IGNORECASE
)
_REPLACES_NEW = re.compile(
    r"\balias\s+for\b|\bcall\b|\bfor\s+new\b|\bnew\s*:?=|\binto\s+(strict\s+)?new\b(?!\s*\.)"
    r"|\breturn\s+(?!\s|(new|old|null|coalesce)\b)",
    re.IGNORECASE,
)
_COMMENT = re.compile(r"('[^']*')|--[^\r\n]*|/\*.*?\*/", re.DOTALL)


@dataclass(frozen=True)
class Trigger:
    """Or a rule."""

    kind: str
    name: str
    table: str
    is_before_row: bool
    is_deferred: bool
    verbs: Sequence[str]
    language: str
    arguments: str
    source: str

    def __str__(self) -> str:
        return f"the {self.kind} {self.name} on {self.table}"

    def is_waived(self, guard: str, allowed: Collection[str]) -> bool:
        return guard in allowed or f"{guard}={self.name}" in allowed

    @property
    def may_redirect(self) -> bool:
        """Whether it may insert the row elsewhere instead."""
        text = _without_comments(self.source)
        return self.is_before_row and bool(
            re.search(r"\b(insert|execute)\b.*\breturn\s+null\b", text, re.IGNORECASE | re.DOTALL)
        )

    def may_set(self, column: str) -> bool:
        """Whether it may change that column of the row that is being written."""
        if not self.is_before_row:
            return False
        if self.language != "plpgsql":
            return column in names_in(f"{self.source} {self.arguments}")
        text = _without_comments(self.source)
        return bool(_REPLACES_NEW.search(text)) or column in _set_in_new(text)


def triggers(session: Session, tables: Collection[int]) -> list[Trigger]:
    return [Trigger(**row) for row in session.rows("catalog.triggers", tables=sorted(tables))]


def names_of(session: Session, tables: Collection[int]) -> set[str]:
    """The names by which source text can reach these tables' rows."""
    return {name for row in session.rows("catalog.lineage", tables=sorted(tables)) for name in row["names"]}


def not_waived(found: Iterable[Trigger], guard: str, allowed: Collection[str]) -> list[Trigger]:
    return [each for each in found if not each.is_waived(guard, allowed)]


def allow_flags(guard: str, found: Iterable[Trigger]) -> str:
    return " ".join(dict.fromkeys(f"--allow {shlex.quote(f'{guard}={each.name}')}" for each in found))


@dataclass(frozen=True)
class Text:
    """Some source text, with that of every function and view that it leads to."""

    text: str
    calls_volatile: bool

    @classmethod
    def of(cls, session: Session, start: str, *, with_triggers: bool = False) -> "Text":
        """`with_triggers` also follows the triggers of the tables that it writes."""
        texts, new, calls_volatile = [_without_comments(start)], _without_comments(start), False
        while new:
            rows = session.rows(
                "catalog.sources",
                words=sorted(names_in(new)),
                called=sorted(names_in(" ".join(re.findall(rf"({_NAME})\s*\(", new)))),
                written=sorted(names_in(" ".join(_WRITTEN.findall(new)))) if with_triggers else [],
            )
            calls_volatile |= any(row["is_volatile"] for row in rows)
            found = sorted({_without_comments(row["source"]) for row in rows} - {"", *texts})
            texts, new = [*texts, *found], ";\n".join(found)
        return cls(";\n".join(texts), calls_volatile)

    @classmethod
    def of_triggers(cls, session: Session, found: Iterable[Trigger]) -> "Text":
        return cls.of(
            session, ";\n".join(f"{each.source}; {each.arguments}" for each in found), with_triggers=True
        )

    @property
    def names(self) -> set[str]:
        return names_in(self.text)

    @property
    def is_dynamic(self) -> bool:
        return "execute" in self.names

    def may_read(self, tables: Iterable[str]) -> bool:
        read = re.findall(
            rf"(?:\b(?:from|join|using|table)\b|,)[\s(]*(?=(?:only\s+)?{_SCHEMA}({_NAME}))",
            self.text,
            re.IGNORECASE,
        )
        return self.is_dynamic or not names_in(" ".join(read)).isdisjoint(tables)

    @property
    def may_change_rows(self) -> bool:
        """Whether it may update or delete rows."""
        return self.is_dynamic or bool(re.search(r"\bset\b|\bdelete\s+from\b", self.text, re.IGNORECASE))

    @property
    def written(self) -> set[str]:
        return names_in(" ".join(_WRITTEN.findall(self.text)))

    def writes(self, tables: Iterable[str]) -> bool:
        return not self.written.isdisjoint(tables)

    def verbs_on(self, tables: Collection[str]) -> list[str]:
        """How it writes these tables, as far as its text shows."""
        return [
            verb
            for verb, words in (
                ("INSERT", r"insert\s+into"),
                ("UPDATE", "update"),
                ("DELETE", r"delete\s+from"),
            )
            for name in re.findall(rf"\b{words}\s+(?:only\s+)?{_SCHEMA}({_NAME})", self.text, re.IGNORECASE)
            if not names_in(name).isdisjoint(tables)
        ]

    def may_update(self, tables: Collection[str], columns: Collection[str]) -> set[str]:
        """Those of a table's columns that it may change, given that it was seen to update that table."""
        assigned = set[str]()
        for statement in self.text.split(";"):
            if Text(statement, False).writes(tables):
                for clause in re.split(r"\bset\b", statement, flags=re.IGNORECASE)[1:]:
                    lists = re.findall(rf"(?:^|,)\s*(\([^()]*\)|{_NAME})\s*[=[.]", clause)
                    assigned |= names_in(" ".join(lists))
        if self.is_dynamic or not assigned:
            return set(columns)
        return (assigned | _set_in_new(self.text)) & set(columns)


def _set_in_new(text: str) -> set[str]:
    found = _ASSIGNED_TO_NEW.findall(text)
    selected = re.findall(
        rf"\bnew\s*\.\s*({_NAME})", " ".join(_into_list(each) for _, each in found), re.IGNORECASE
    )
    return names_in(" ".join([*(name for name, _ in found), *selected]))


def _into_list(rest: str) -> str:
    """What follows INTO is a list of variables, unless it is an INSERT's table."""
    return re.split(r"\(|\b(?:from|values|select|using)\b", rest, maxsplit=1, flags=re.IGNORECASE)[0]


def _without_comments(text: str) -> str:
    return _COMMENT.sub(lambda found: found[1] or " ", text)


def names_in(text: str) -> set[str]:
    words = re.findall(r"[\w$]+", text)
    quoted = (name.replace('""', '"') for name in re.findall(r'"((?:[^"]|"")+)"', text))
    return {*words, *(word.lower() for word in words), *quoted}


def writers(session: Session, found: Sequence[Trigger], table: int) -> list[Trigger]:
    """Those of the triggers that can have written the table."""
    names, texts = names_of(session, [table]), [(each, Text.of(session, each.source)) for each in found]
    named = [each for each, text in texts if text.writes(names)]
    return named or [each for each, text in texts if text.is_dynamic] or list(found)
