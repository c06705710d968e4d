"""Decides whether a request is new work, or repeats an operation that exists."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from bgops.db.session import Session
from bgops.errors import Conflict
from bgops.options import Options
from bgops.planning.requests import Subject
from bgops.statuses import Status
from bgops.store import identities
from bgops.store.identities import Earlier, Identity

# These settings change how fast a statement runs, or what is logged, but not what it does.
_TUNING = re.compile(
    r"\w+_(mem|cost|buffers|io_concurrency|collapse_limit|flush_after)"
    r"|(enable|jit|geqo|log|debug|track|commit|wal|max_parallel|min_parallel|parallel)(_\w+)?|auto_explain\.\w+"
    r"|synchronous_commit|effective_cache_size|hash_mem_multiplier|temp_file_limit|temp_tablespaces|plan_cache_mode"
    r"|constraint_exclusion|cursor_tuple_fraction|client_min_messages|deadlock_timeout|gin_pending_list_limit"
)


@dataclass(frozen=True)
class Repeat:
    repeats: Earlier | None = None  # the operation that it is, if it is not new
    warnings: tuple[str, ...] = ()


def tuning_settings(settings: Iterable[tuple[str, str]]) -> dict[str, str]:
    return {name: value for name, value in settings if _TUNING.fullmatch(name)}


def identify(subject: Subject, options: Options) -> Identity:
    essential = {name: value for name, value in options.set if not _TUNING.fullmatch(name)}
    return Identity(options.name, _hash(subject, dict(options.set)), work=_hash(subject, essential))


def judge(
    session: Session, identity: Identity, own: Earlier | None, subject: Subject, options: Options
) -> Repeat:
    """Refuses a request that would do the same work twice by accident. `own` has the same identity."""
    found = {
        *identities.with_same_work(session, identity),
        *_queued_by_first_release(session, subject, options),
    }
    same_work = sorted(found, key=lambda each: each.id, reverse=True)
    if own and own.fingerprint != identity.fingerprint and own.id not in [each.id for each in same_work]:
        raise Conflict(
            f"the name {options.name} is taken by operation {own.id}, which does other work; choose another name"
        )
    if options.name is None:
        unnamed = [each for each in same_work if each.name is None]
        own = next((each for each in unnamed if not each.status.is_final), unnamed[0] if unnamed else own)
    if own and not _runs_again(own, options):
        return Repeat(repeats=own)
    others = [each for each in same_work if own is None or each.id != own.id]
    for other in others:
        if not other.status.is_final and None in (other.name, options.name):
            how = f"with --name {other.name}" if other.name else "without a name"
            raise Conflict(
                f"the same work is already operation {other.id}, which is {other.status}, and this would do it twice; "
                f"repeat the command {how} to continue that operation as it is, or cancel it first"
            )
    if options.again or not others:
        return Repeat()
    latest = others[0]
    named = f" ({latest.name})" if latest.name else ""
    return Repeat(
        warnings=(
            f"the same work was queued before as operation {latest.id}{named}, which is {latest.status}",
        )
    )


def _hash(subject: Subject, settings: Mapping[str, str]) -> str:
    """The table is identified by name. Its OID changes in a dump and restore, so the work would run twice."""
    parts = [subject.fingerprint, subject.table.schema, subject.table.name, sorted(settings.items())]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _queued_by_first_release(session: Session, subject: Subject, options: Options) -> list[Earlier]:
    """That release hashed tuning settings too, so each candidate is hashed again with its own."""
    essential = {name: value for name, value in options.set if not _TUNING.fullmatch(name)}
    found = []
    for earlier, settings in identities.without_work_hash(session, subject.table.label):
        tuning = tuning_settings(settings.items())
        # Every operation has `jit`, whether or not it was given.
        variants = (tuning, {name: value for name, value in tuning.items() if name != "jit"})
        if earlier.fingerprint in [_hash(subject, essential | variant) for variant in variants]:
            found.append(earlier)
    return found


def _runs_again(earlier: Earlier, options: Options) -> bool:
    if not earlier.status.is_final:
        return False
    if earlier.undone_by and not options.again:
        raise Conflict(
            f"this work was operation {earlier.id}, which was undone; to do it all once more, give --again"
        )
    if not options.again and (earlier.status is Status.CANCELLED or options.name is None):
        done = (
            "was cancelled, perhaps partway,"
            if earlier.status is Status.CANCELLED
            else "has already finished"
        )
        raise Conflict(f"this work {done} as operation {earlier.id}; to do it all once more, give --again")
    return options.again
