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
    """Returns how many messages or files the listener would have refused."""
    refused = tests = 0
    unmapped: dict[tuple[str, str], Unmapped] = {}
    for name, data in files:
        for number, message in enumerate(list(split_messages(data)) or [b""], 1):
            place = f"{name}, message {number}"
            try:
                conversion = convert(message, site, now)
            except InvalidInput as why:
                _remark(err, place, "skipped", Remark("the text", why.reason, why.message))
                refused += 1
                continue
            records = conversion.records
            out.writelines(json.dumps(_plain(record), ensure_ascii=False) + "\n" for record in records)
            for remark in conversion.skipped:
                _remark(err, place, "skipped", remark)
            for remark in conversion.cautions:
                _remark(err, place, "check", remark)
            tests += conversion.is_test
            refused += bool(conversion.faults and not records)
            unmapped |= {(entry.table, entry.code): entry for entry in conversion.unmapped}
    if tests:
        print(f"{tests} marked as test data (MSH-11), which needs listen --accept-test-data", file=err)
    _suggest(err, list(unmapped.values()))
    return refused


def _plain(record: VitalsSample | HisEvent) -> dict[str, Any]:
    def tidied(fields: dict[str, Any]) -> dict[str, Any]:
        return {
            name: _iso(value) if name in _TIMES else tidied(value) if isinstance(value, dict) else value
            for name, value in fields.items()
            if value not in (None, (), "UNKNOWN") and not (value == {} and fields is not whole)
        }

    whole = msgspec.to_builtins(record)
    return {"type": type(record).__name__} | tidied(whole)


def _iso(at: int) -> str:
    return as_datetime(at).isoformat(timespec="milliseconds" if at % 1000 else "seconds")[:-6] + "Z"


def _remark(err: TextIO, place: str, verb: str, remark: Remark) -> None:
    print(printable(f"{place}: {verb} {remark.where}: {remark.message} [{remark.reason}]"), file=err)


def _suggest(err: TextIO, unmapped: list[Unmapped]) -> None:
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
