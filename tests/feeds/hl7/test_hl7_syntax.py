"""Segments, times and frames, with the faults that other HL7 readers are known to have had."""

import random
import tomllib
from pathlib import Path

import hl7
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from periop.feeds.hl7.convert import convert
from periop.feeds.hl7.message import Hl7Message, Segment, escape, split_messages
from periop.feeds.hl7.mllp import AckCode, Deframer, Frame, acknowledgement, framed
from periop.feeds.hl7.site import Site
from periop.schemas import wire
from periop.schemas.record import InvalidInput
from support.hospital import NOW, at, channels, cuff, heart_rate, message, obx, oru, read, reasons, siu

CLEAN = oru(heart_rate(71), *cuff(120, 80, 93))
EXAMPLES = Path(__file__).parents[3] / "examples" / "hl7"
EXAMPLE_SITE = tomllib.loads((EXAMPLES.parent / "site.toml").read_text())


@pytest.mark.parametrize(
    "variant",
    [
        *(CLEAN.replace(b"\r", ending) for ending in (b"\n", b"\r\n", b"\r\r", b"\n\n", b" \r", b"\r\r\n")),
        CLEAN.rstrip(),
        CLEAN.replace(b"\r", b"\n") + b"\r",
        b"\xef\xbb\xbf\n" + CLEAN,
        CLEAN.translate(bytes.maketrans(b"|^~\\&", b"#*!?$")),
        CLEAN.replace(b"^~\\&", b"^~\\&#"),
    ],
)
def test_other_endings_and_delimiters_give_the_same_samples(variant):
    assert read(variant).samples == read(CLEAN).samples != []


def test_a_line_feed_inside_a_note_is_text():
    data = oru(heart_rate(71), "NTE|1||first line\nPID is on the second", obx("150456^^MDC", 98, "%"))
    assert Hl7Message(data).first("NTE").text(3) == "first line\nPID is on the second"
    assert [channels(sample) for sample in read(data).samples] == [{"heart_rate": 71, "spo2": 98}]


def test_mixed_endings_do_not_hide_a_change_of_patient():
    samples = read(oru(heart_rate(71) + "\nPID|||P2", heart_rate(99))).samples
    assert [(sample.patient_id, sample.heart_rate) for sample in samples] == [("P1", 71), ("P2", 99)]


def test_only_a_value_may_be_long():
    assert read(oru(heart_rate(), obx("X", "x" * 500_000, kind="ED"), "NTE|" + "x" * 9_000)).samples
    for data in (oru(*[heart_rate()] * 2_000), oru(heart_rate(), patient="PID|||" + "a~" * 2_000)):
        assert reasons(read(data)) == ["too-large"]


def test_a_file_may_hold_a_batch_or_frames():
    batch = b"FHS|^~\\&|x\rBHS|^~\\&|x\r" + CLEAN + CLEAN + b"BTS|2\rFTS|1\r"
    for data in (batch, framed(CLEAN) * 2, CLEAN + b"\n\n\xef\xbb\xbf" + CLEAN):
        assert list(split_messages(data)) == [CLEAN.rstrip()] * 2


@pytest.mark.parametrize("between", [b"", b" ", b"\n    ", b"\r\t", b"\xef\xbb\xbf"])
def test_messages_that_were_joined_or_indented_stay_apart(between):
    assert list(split_messages(CLEAN.rstrip() + between + CLEAN)) == [CLEAN.rstrip()] * 2


def test_a_frame_of_stray_rows_does_not_join_the_message_before_it():
    stray = heart_rate(140).encode()
    assert list(split_messages(framed(CLEAN) + framed(stray))) == [CLEAN.rstrip(), stray]


def test_a_message_that_has_lost_its_line_ends_is_a_fault():
    assert [fault.reason for fault in read(CLEAN.replace(b"\r", b" ")).faults] == ["one-line"]


@pytest.mark.parametrize(
    ("encoding", "more", "site"),
    [("utf-8", "", {}), ("latin-1", "||||||8859/1", {}), ("cp1252", "", {"encoding": "cp1252"})],
)
def test_text_is_read_in_its_declared_encoding(encoding, more, site):
    data = oru(heart_rate(), bed="PV1||I|Bloc opératoire", more=more).decode().encode(encoding)
    assert read(data, **site).samples[0].location == "Bloc opératoire"


@given(st.text(st.characters(codec="utf-8"), min_size=1).filter(lambda t: t == t.strip() and t != '""'))
def test_escaped_text_reads_back(text):
    assert Segment(["NTE", escape(text)]).text(1) == text


@pytest.mark.parametrize(
    ("sent", "ordered", "observed", "zone", "expected"),
    [
        ("20240101120000", "", "", "Asia/Seoul", "2024-01-01T03:00Z"),
        ("20240101120000+0300", "20240101115900", "", "Asia/Seoul", "2024-01-01T08:59Z"),
        ("20240101120000+0300", "20240101115900", "202401011158", "", "2024-01-01T08:58Z"),
        ("20240101120000+0300", "", "20240101025800-0600", "", "2024-01-01T08:58Z"),
        ("20240101120000", "", "20240101115800+0530", "", "2024-01-01T06:28Z"),
        ("", "00000000000000", "20240101104837250+0800", "", "2024-01-01T02:48:37.250Z"),
        ("nonsense", "20240101104837.1106+0800", "", "", "2024-01-01T02:48:37.110Z"),
        ("", "", "", "", "2024-01-01T12:00:05Z"),
    ],
)
def test_a_reading_takes_the_nearest_time_and_offset(sent, ordered, observed, zone, expected):
    conversion = read(oru(heart_rate(time=observed), time=ordered, sent=sent), timezone=zone)
    assert [sample.observed_at for sample in conversion.samples] == [at(expected)]


@pytest.mark.parametrize(
    "data",
    [
        oru(heart_rate(), sent="20240101120000"),
        oru(heart_rate(time="20240101120000"), sent=""),
        oru(obx("718-7^^LN", 13, "g/dL"), time="20240101120000", sent=""),
        message("ADT^A01", "PID|||P1||||19600101|F", sent="20240101120000"),
        siu("S12", sent="20240101120000"),
        message("RAS^O17", "PID|||P1", "RXA|0|1|20240101120000||fentanyl|50|ug", sent=""),
    ],
)
def test_a_time_with_no_offset_and_no_zone_is_refused_whatever_the_hosts_zone(data):
    conversion = read(data)
    assert (conversion.records, reasons(conversion)) == ([], ["naive-time"])
    assert read(data, timezone="Asia/Seoul").records


@pytest.mark.parametrize("received", ["2024-10-27T00:30:02Z", "2024-10-27T01:30:02Z"])
def test_the_repeated_autumn_hour_is_settled_by_receipt(received):
    data = oru(heart_rate(time="20241027012900"), sent="20241027013000")
    [sample] = read(data, at(received), timezone="Europe/London").samples
    assert sample.observed_at == at(received) - 62_000


@pytest.mark.parametrize("time", ["00000000000000", "20241301120000", "20240331013000", "20240101", "12:00"])
def test_a_bad_time_loses_only_its_row(time):
    data = oru(heart_rate(time=time), obx("150456^^MDC", 98, "%"), sent="20240331120000")
    conversion = read(data, timezone="Europe/London")
    assert (channels(*conversion.samples), reasons(conversion)) == ({"spo2": 98}, ["bad-time"])


def test_a_row_takes_the_time_of_the_channel_that_holds_it():
    channel = obx("70687^^MDC", "", path="1.16.1.0", status="X", time="20240101115000")
    conversion = read(oru(channel, *cuff(120, 80, path="1.16.1.1"), heart_rate(path="1.1.1.1")))
    assert [sample.observed_at for sample in conversion.samples] == [at("2024-01-01T11:50Z"), NOW - 5_000]


def deframed(*pieces, max_bytes=1_000):
    deframer = Deframer(max_bytes)
    return [frame for piece in pieces for frame in deframer.feed(piece)] + deframer.flush()


def test_frames_survive_being_cut_at_any_point():
    stream = framed(CLEAN) + b"\n" + framed(CLEAN)
    for cut in range(len(stream)):
        assert deframed(stream[:cut], stream[cut:]) == [Frame(CLEAN)] * 2


@pytest.mark.parametrize(
    ("bad", "frame"),
    [
        (b"\x0bMSH|a\x1c\n", Frame(b"MSH|a", "unterminated")),
        (b"\x0bMSH|a\x1c", Frame(b"MSH|a", "unterminated")),
        (b"\x0bMSH|a\r", Frame(b"MSH|a\r", "unterminated")),
        (b"MSH|a\x1c\r", Frame(b"MSH|a", "unframed")),
        (framed(b"x" * 5_000), Frame(b"x" * 1_000, "too-large")),
    ],
)
def test_a_bad_frame_keeps_its_bytes_and_spares_the_next(bad, frame):
    assert deframed(bad + framed(CLEAN)) == [frame, Frame(CLEAN)]


@settings(max_examples=400)
@given(st.lists(st.lists(st.sampled_from(b"\x0b\x1c\r\nab "), max_size=12).map(bytes)))
def test_any_bytes_give_the_same_frames_however_they_are_cut(pieces):
    frames = deframed(*pieces, framed(b"last"), max_bytes=6)
    assert frames == deframed(b"".join(pieces) + framed(b"last"), max_bytes=6)
    assert frames[-1] == Frame(b"last") and max(len(frame.data) for frame in frames) <= 6


@pytest.mark.parametrize(
    ("more", "codes"), [("", "AA AE AR"), ("|||AL|NE", "CA CR CE"), ("|||NE|AL", "AA AE AR")]
)
def test_another_library_reads_the_acknowledgement(more, codes):
    header = Hl7Message(oru(control="id\\F\\7", more=more)).header
    for verdict, code in zip(AckCode, codes.split(), strict=True):
        [frame] = deframed(acknowledgement(header, verdict, "a|b\r\x1c", "9", NOW))
        ack = hl7.parse(frame.data)
        assert [ack[f"MSA.{n}"] for n in (1, 2, 3)] == [code, "id|7", "a|b\r\x1c"]
        assert (ack["MSH.5"], ack["MSH.9"]) == ("APP", "ACK")


SEEDS = [
    *(data for file in sorted(EXAMPLES.glob("*.hl7")) for data in split_messages(file.read_bytes())),
    message("ADT^A40", "EVN||20240101", "PID|||P1||||19600101|F" + "|" * 21 + "20240101|Y", "MRG|P0"),
    message("ADT^A03", "PID|||P1", "PV1" + "|" * 36 + "20", obx("8302-2", 70, "in")),
    oru(*(obx(f"{code}^^99PERIOP", "140/90", kind="ST") for code in ("nibp", "asa", "pain", "has:x"))),
    siu("S14", obx("In Room", "202401011100", kind="DTM"), obx("booking:classes^^99PERIOP", "a~b")),
    message("RAS^O17", "PID|||P1", "RXA|0|1|202401011100||fluid:colloid^^99PERIOP|1|L", "RXR|IV"),
]
TOKENS = [
    *(bytes([byte]) for byte in b"|^~\\&\r\n\x00\x0b\x1c\xff-+.:/<"),
    *b'"" D W C X nan inf 1e99 -1 0 99PERIOP \\X00\\ \\XFF\\ 99991231235959 00010101 19700101+1400'.split(),
    *"² ٣ \u0131 lab: fluid:x channel:! booking:incision_grade grade:x \ud7ff".encode().split(),
    b"9" * 5_000,
]


def mutated(rng, data):
    for _ in range(rng.randint(1, 4)):
        mark = rng.choice([b"|", b"|", b"^", b"\r", b"0"])
        parts = data.split(mark)
        other = rng.choice(rng.choice(SEEDS).split(mark))
        index = rng.randrange(len(parts))
        parts[index] = rng.choice([rng.choice(TOKENS), parts[index] + rng.choice(TOKENS), other, b""])
        data = mark.join(parts)
    return data


def test_mutated_messages_never_crash_and_give_only_what_can_be_sent():
    rng, site, converted = random.Random(6), Site(EXAMPLE_SITE), 0
    for _ in range(15_000):
        data = mutated(rng, rng.choice(SEEDS))
        try:
            conversion = convert(data, site, NOW)
        except InvalidInput as refusal:
            assert refusal.reason == "not-hl7"
            continue
        assert conversion.records or conversion.skipped
        assert all(len(wire.encode(record)) < wire.MAX_MESSAGE_BYTES for record in conversion.records)
        reply = acknowledgement(conversion.message.header, AckCode.REFUSED, str(conversion.skipped), "1", NOW)
        assert [frame.fault for frame in deframed(reply, max_bytes=20_000)] == [None]
        converted += bool(conversion.records)
    assert converted > 5_000
