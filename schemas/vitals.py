"""What a monitor sends."""

from typing import Annotated

from .record import Float32, Instant, Record, doc

CHANNELS = (
    "nibp_sys", "nibp_dia", "nibp_mean", "art_sys", "art_dia", "art_mean", "heart_rate", "pulse", "spo2",
)  # fmt: skip
"""The channels with a field of their own, in the order that the journal packs them."""

PAPER_CHANNELS = ("nibp_sys", "nibp_dia", "art_sys", "art_dia", "heart_rate", "pulse", "spo2")
"""The monitor channels that the DoseFormer paper reads."""


class VitalsSample(Record, frozen=True):
    """Any subset of a monitor's channels at one instant. Leave out what was not measured; never send 0."""

    observed_at: Annotated[Instant, doc("When it was measured. A cuff reading keeps the time of its cycle.")]
    operation_id: Annotated[str | None, doc("Without it, location or patient finds the operation.")] = None
    patient_id: Annotated[str | None, doc("The patient admitted on the monitor, if any.")] = None
    location: Annotated[str | None, doc("The theatre or recovery bay, as milestones name it.")] = None
    device_id: Annotated[str | None, doc("The monitor.")] = None
    nibp_sys: Annotated[Float32 | None, doc("Cuff systolic pressure, mmHg.")] = None
    nibp_dia: Annotated[Float32 | None, doc("Cuff diastolic pressure, mmHg.")] = None
    nibp_mean: Annotated[Float32 | None, doc("Cuff mean pressure, mmHg.")] = None
    art_sys: Annotated[Float32 | None, doc("Arterial line systolic pressure, mmHg.")] = None
    art_dia: Annotated[Float32 | None, doc("Arterial line diastolic pressure, mmHg.")] = None
    art_mean: Annotated[Float32 | None, doc("Arterial line mean pressure, mmHg.")] = None
    heart_rate: Annotated[Float32 | None, doc("From the ECG, per minute.")] = None
    pulse: Annotated[Float32 | None, doc("From the oximeter, cuff or line, per minute.")] = None
    spo2: Annotated[Float32 | None, doc("Oxygen saturation, percent.")] = None
    other: Annotated[
        dict[str, Float32] | None,
        doc("More channels by lower-case name: temperature (Celsius), resp_rate, etco2 (mmHg), or your own."),
    ] = None
