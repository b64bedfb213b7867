"""What the listener would make of some files, written for the engineer who is setting it up."""

import json
from collections.abc import Iterable
from typing import Any, TextIO

import msgspec

from ...feeds.hl7.conversion import Remark, Unmapped
from ...feeds.hl7.convert import convert
from ...feeds.hl7.message import split_messages
from ...feeds.hl7.site import Site
from ...schemas.his import HisEvent
from ...schemas.record import InvalidInput, as_datetime
from ...schemas.vitals import VitalsSample
from .display_text import printable

_TIMES = ("observed_at", "occurred_at", "recorded_at", "scheduled_at")


def dry_run(files: Iterable[tuple[str, bytes]], site: Site, now: int, out: TextIO, err: TextIO) -> int:
    """Write the records that the files give to `out`, as JSON lines, and remarks on them to `err`.

    Returns how many messages or files the listener would have refused.
    """
    refused = 0
    test_messages = 0
    unmapped: dict[tuple[str, str], Unmapped] = {}
    for name, data in files:
        messages = list(split_messages(data)) or [b""]  # so that a file with no message is refused
        for number, message in enumerate(messages, 1):
            place = f"{name}, message {number}"
            try:
                conversion = convert(message, site, now)
            except InvalidInput as error:
                _print_remark(err, place, "skipped", Remark("the text", error.reason, error.message))
                refused += 1
                continue
            records = conversion.records
            out.writelines(json.dumps(_as_json(record), ensure_ascii=False) + "\n" for record in records)
            for remark in conversion.skipped:
                _print_remark(err, place, "skipped", remark)
            for remark in conversion.cautions:
                _print_remark(err, place, "check", remark)
            if conversion.is_test:
                test_messages += 1
            if conversion.faults and not records:
                refused += 1
            unmapped |= {(entry.table, entry.code): entry for entry in conversion.unmapped}
    if test_messages:
        print(
            f"{test_messages} marked as test data (MSH-11), which needs listen --accept-test-data", file=err
        )
    _suggest_mappings(err, list(unmapped.values()))
    return refused


def _as_json(record: VitalsSample | HisEvent) -> dict[str, Any]:
    """The record's type, and those of its fields that say something."""
    return {"type": type(record).__name__} | _stated_fields(msgspec.to_builtins(record), nested=False)


def _stated_fields(fields: dict[str, Any], *, nested: bool) -> dict[str, Any]:
    """The fields that are not empty or unknown, with their times in ISO 8601.

    An empty table stays at the top level, where it may be an event's body and so says what kind it is.
    """
    stated: dict[str, Any] = {}
    for name, value in fields.items():
        if value in (None, (), "UNKNOWN") or (nested and value == {}):
            continue
        if name in _TIMES:
            stated[name] = _iso(value)
        elif isinstance(value, dict):
            stated[name] = _stated_fields(value, nested=True)
        else:
            stated[name] = value
    return stated


def _iso(at: int) -> str:
    """A time in UTC, with milliseconds only if it has any."""
    timespec = "milliseconds" if at % 1000 else "seconds"
    return as_datetime(at).isoformat(timespec=timespec).removesuffix("+00:00") + "Z"


def _print_remark(err: TextIO, place: str, verb: str, remark: Remark) -> None:
    print(printable(f"{place}: {verb} {remark.where}: {remark.message} [{remark.reason}]"), file=err)


def _suggest_mappings(err: TextIO, unmapped: list[Unmapped]) -> None:
    """Print the unmapped codes as TOML, ready to be pasted into the site file."""
    if unmapped:
        print(
            '\n# For the site file. Change "ignore" to what a code means, where a score needs it.', file=err
        )
    for table in sorted({entry.table for entry in unmapped}):
        print(f"[{table}]", file=err)
        for entry in unmapped:
            if entry.table == table:
                key = json.dumps(printable(entry.code), ensure_ascii=False)
                print(f'{key} = "ignore"  # {printable(entry.label)}'.removesuffix("  # "), file=err)
