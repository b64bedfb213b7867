"""New ids and dates, under a secret that is made for one export and kept nowhere."""

import secrets
from collections.abc import Sequence

from msgspec.structs import replace

from ...schemas.his import HisEvent
from ...schemas.journal import JournalEntry
from ...schemas.patients import Identities, pseudonym
from ...schemas.record import DAY

MAX_SHIFT_DAYS = 365
_ID_PREFIXES = {"simulator": "sim0-", "site": "op-"}


class Deidentifier:
    """Gives operations, patients and events new ids, and moves each patient's dates by one shift."""

    def __init__(self, identities: Identities | None = None) -> None:
        """Make a fresh secret. The dates of all the ids in one group of `identities` move together."""
        self._secret = secrets.token_bytes(32)
        self._identities = identities or Identities()

    def operation_id(self, old: str, source: str) -> str:
        """An operation's new id.

        The source still shows, so that a bundle trained on simulated data goes on saying so.
        """
        prefix = _ID_PREFIXES.get(source, f"{source}-")
        return f"{prefix}{self._number('operation', old):020}"

    def patient_id(self, old: str) -> str:
        """A patient's new id, which is the same in all their operations."""
        return f"patient-{self._number('patient', old):020}"

    def shift(self, patient: str) -> int:
        """The milliseconds to add to all of a patient's times.

        It is into the past, so that nothing lands in the future; by whole days, so that no bin's edge moves.
        """
        days = 1 + self._number("shift", self._identities.survivor(patient)) % MAX_SHIFT_DAYS
        return -days * DAY

    def events(self, entries: Sequence[JournalEntry], shift: int) -> list[tuple[int, HisEvent]]:
        """An operation's events under their new ids and times, each with its entry's number."""
        events = [(number, fact.event) for number, entry in enumerate(entries) for fact in entry.facts]
        # Ids settle the order of events at one instant, so the new ones sort as the old did.
        old_ids = sorted({event.event_id for _, event in events})
        new_ids = {old: f"{rank:06}" for rank, old in enumerate(old_ids)}
        return [(number, self._event(event, new_ids[event.event_id], shift)) for number, event in events]

    def _event(self, event: HisEvent, event_id: str, shift: int) -> HisEvent:
        booking = event.booking
        merge = event.merge
        if booking and booking.scheduled_at is not None:
            booking = replace(booking, scheduled_at=booking.scheduled_at + shift)
        return replace(
            event,
            event_id=event_id,
            patient_id=event.patient_id and self.patient_id(event.patient_id),
            occurred_at=event.occurred_at + shift,
            recorded_at=None if event.recorded_at is None else event.recorded_at + shift,
            booking=booking,
            merge=merge and replace(merge, former_patient_id=self.patient_id(merge.former_patient_id)),
        )

    def _number(self, purpose: str, name: str) -> int:
        """A 64-bit number from the name and the secret. Each purpose gets an unrelated one."""
        return int(pseudonym(f"{purpose} {name}", self._secret)[:16], 16)


def arrival_lag(entries: Sequence[JournalEntry]) -> int:
    """The least that any entry came after its content.

    Operations that were loaded in bulk all arrived on one day, which would give their shifts away. Taking the
    lag off hides that day, and the engine reads only the gaps between arrivals.
    """
    lags = [entry.received_at - entry.samples.last_at for entry in entries if entry.samples]
    lags += [entry.received_at - fact.event.known_at for entry in entries for fact in entry.facts]
    return min(lags, default=0)
