"""A monitor's rows as samples: one for each instant, and one of its own for each cuff reading."""

from typing import Any, NamedTuple

from ...schemas.checks import MAX_EXTRA_CHANNELS, channel_name, check_id
from ...schemas.record import HOUR, InvalidInput
from ...schemas.units import CHANNEL_LIMITS, OTHER_CHANNEL_LIMITS, within
from ...schemas.vitals import CHANNELS, VitalsSample
from ..measures import converted
from .codes import CUFF_PULSE
from .conversion import Conversion
from .rows import ObxRow

# Each is systolic, diastolic and mean.
_CUFF = CHANNELS[:3]
_LINE = CHANNELS[3:6]


class _ChannelValue(NamedTuple):
    """A value in its channel's standard unit, and the row that it came from."""

    value: float
    row: ObxRow


class SampleBuilder:
    """Gathers one subject's vitals by time and channel, and then adds them to the conversion as samples."""

    def __init__(self, conversion: Conversion) -> None:
        self._conversion = conversion
        self._by_time: dict[int, dict[str, _ChannelValue]] = {}

    def __bool__(self) -> bool:
        return bool(self._by_time)

    def add(self, row: ObxRow) -> None:
        """Take in a row's values. Of two for one channel and time, the less preferred is skipped."""
        if row.meaning.kind == "channel":
            values = {channel_name(row.meaning.name): row.number()}
        else:  # 140/90, or 140/90 (107)
            parts = row.value.replace("(", "/").rstrip(")").split("/")
            if len(parts) not in (2, 3):
                raise InvalidInput("not-a-number", f"{row.value[:40]!r} is not a pressure, such as 140/90")
            names = _CUFF if row.meaning.kind == "nibp" else _LINE
            values = dict(zip(names, map(row.number, parts), strict=False))
        # A monitor's ways to write a gap are all zero or less, and such a row's time may be a filler too.
        if all(value <= 0 and name in CHANNEL_LIMITS for name, value in values.items()):
            raise InvalidInput("no-value", f"{row.value} stands for no reading")
        unit = row.unit
        at = row.at()
        for name, value in values.items():
            reading = _ChannelValue(converted(name, value, unit), row)
            channels = self._by_time.setdefault(at, {})
            rival = channels.get(name)
            if rival:
                reading, loser = sorted((rival, reading), key=lambda each: self._preference(name, each))
                second = f"{name} {loser.value:g} gives way to {reading.value:g} from another row"
                self._conversion.skip(loser.row.where, InvalidInput("second-source", second))
            channels[name] = reading

    def _preference(self, name: str, reading: _ChannelValue) -> tuple[bool, int, int]:
        """A sort key, best first: a plausible value, then the site's preferred source, then the rank."""
        prefer = self._conversion.feed.prefer
        path = reading.row.obx.raw(4) + "."
        position = next((n for n, start in enumerate(prefer) if path.startswith(start + ".")), len(prefer))
        implausible = _range_fault(name, reading.value) is not None
        return implausible, position, reading.row.meaning.rank

    def finish(self, patient_id: str | None, location: str | None, device_id: str | None) -> None:
        """Add the samples to the conversion. A cuff reading, with any pulse that it took, has its own."""
        conversion = self._conversion
        for name, text in (("a location", location), ("a device id", device_id)):
            if text is not None:
                check_id(name, text)
        for at, channels in self._by_time.items():
            values = self._plausible(channels)
            cuff = {name: values.pop(name) for name in _CUFF if name in values}
            if cuff and "pulse" in values and channels["pulse"].row.meaning.rank == CUFF_PULSE:
                cuff["pulse"] = values.pop("pulse")
            other = {name: values.pop(name) for name in list(values) if name not in CHANNELS}
            if other:
                if len(other) > MAX_EXTRA_CHANNELS:
                    raise InvalidInput("too-large", f"it has more than {MAX_EXTRA_CHANNELS} extra channels")
                values["other"] = other
            for part in filter(None, (cuff, values)):
                conversion.samples.append(VitalsSample(at, None, patient_id, location, device_id, **part))
                conversion.check_clock(at)
            if cuff and conversion.sent_at and conversion.sent_at - at > HOUR:
                hours = (conversion.sent_at - at) / HOUR
                old = f"the cuff reading is {hours:.1f} hours old: it keeps the time of its cycle"
                conversion.caution("OBX-14", "old-cuff", old)
        if conversion.samples and not (patient_id or location):
            nowhere = "no patient or bed is named: give the device or its feed a location in the site file"
            conversion.caution("PV1-3", "no-location", nowhere)

    def _plausible(self, channels: dict[str, _ChannelValue]) -> dict[str, Any]:
        """The values that can be believed, by channel. The rest are noted as skipped."""
        faults = {}
        for name, reading in channels.items():
            fault = _range_fault(name, reading.value)
            if fault:
                faults[name] = fault
        # A pressure is one measurement: an aborted cuff cycle or a flushed line spoils all three numbers.
        for names in (_CUFF, _LINE):
            systolic = channels.get(names[0])
            diastolic = channels.get(names[1])
            out_of_range = names[0] in faults or names[1] in faults
            inverted = systolic and diastolic and systolic.value <= diastolic.value
            if out_of_range or inverted:
                spoilt = InvalidInput("implausible", "it is part of an implausible pressure")
                faults = {name: spoilt for name in names if name in channels} | faults
        for name, fault in faults.items():
            self._conversion.skip(channels[name].row.where, fault)
        return {name: reading.value for name, reading in channels.items() if name not in faults}


def _range_fault(name: str, value: float) -> InvalidInput | None:
    """The error for a value outside its channel's limits, or None for one within them."""
    try:
        within(name, value, *CHANNEL_LIMITS.get(name, OTHER_CHANNEL_LIMITS))
    except InvalidInput as fault:
        return fault
    return None
