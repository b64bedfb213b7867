"""HL7 v2's syntax: bytes to segments, fields and components. It knows nothing of what they mean."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache

from ...schemas.record import InvalidInput

NULL = '""'
"""HL7's way to say that a value has been deleted. It reads as empty."""
DELIMITERS = "|^~\\&"

_BOM = b"\xef\xbb\xbf"
_PADDING = b" \t\r\n\x00\x0b\x1a\x1c"
_USUAL_START = b"MSH" + DELIMITERS.encode()
_MESSAGE_START = re.compile(
    rb"[\r\n\x0b\x1c](?:(?<![\r\n])|[ \t]*(?:\xef\xbb\xbf)?(?=(?:MSH|[BF][HT]S)[^\w\s]))"
)
"""Either end of an MLLP frame, or a line end before a header."""
_BATCH_SEGMENTS = (b"FHS", b"BHS", b"BTS", b"FTS")
_HEADER = re.compile(rb"MSH([^\w\s\x80-\xff])((?:(?!\1)[!-/:-@\[-`{-~]){2,5})\1[^\r\n]*")
_LINE_FEED_BEFORE_SEGMENT = re.compile(r"\n(?=[A-Z][A-Z0-9]{2}\|)")
_ESCAPE = re.compile(r"\\([FSRET]|X(?:[0-9A-Fa-f]{2})+)\\")
_ESCAPED = {ord(char): f"\\{letter}\\" for char, letter in zip(DELIMITERS, "FSRET", strict=True)} | {
    code: f"\\X{code:02X}\\" for code in range(0x20)
}
_CHARSETS = {
    "UNICODE UTF-8": "utf-8", "GB 18030-2000": "gb18030", "BIG-5": "big5", "KS X 1001": "euc-kr",
    **{f"8859/{part}": f"iso8859-{part}" for part in (*range(1, 10), 15)},
}  # fmt: skip


class Segment:
    """One line of a message, such as a PID or an OBX, split into its fields.

    Fields and components count from 1, as in the standard. Whatever is not there is empty.
    """

    __slots__ = ("_delimiters", "fields", "name")

    def __init__(self, fields: list[str], delimiters: str = DELIMITERS) -> None:
        self.name = fields[0]
        self.fields = fields
        self._delimiters = delimiters

    def raw(self, field: int) -> str:
        """The whole field, still escaped."""
        return self.fields[field].strip() if field < len(self.fields) else ""

    def text(self, field: int, component: int = 1) -> str:
        """The unescaped text of a component's first part, from the field's first repeat."""
        raw = self.raw(field)
        if not raw or (component == 1 and raw.isalnum()):
            return raw
        components = raw.partition("~")[0].split("^")
        if component > len(components):
            return ""
        return self._plain(components[component - 1].partition("&")[0])

    def repeats(self, field: int, width: int) -> list[list[str]]:
        """Each repeat as `width` components. A component's parts stay joined by `&`."""
        rows = (repeat.split("^") + [""] * width for repeat in self.raw(field).split("~"))
        return [[self._plain(component) for component in row[:width]] for row in rows]

    def title(self, field: int) -> str:
        """The segment as a remark names it: by the code and label in this field."""
        return f"{self.name} {' '.join(self.raw(field)[:80].split('^')[:2])}".strip()

    def _plain(self, text: str) -> str:
        """The text stripped and unescaped. HL7's null reads as empty."""
        text = text.strip()
        if "\\" in text:
            return _ESCAPE.sub(self._unescaped, text)
        return "" if text == NULL else text

    def _unescaped(self, match: re.Match[str]) -> str:
        """What one escape sequence stands for: bytes in hex, or one of the sender's own delimiters."""
        code = match[1]
        if code[0] == "X":
            return bytes.fromhex(code[1:]).decode(errors="backslashreplace")
        return self._delimiters["FSRET".index(code)]


ABSENT = Segment([""])
"""Stands in for a segment that the message does not have. All its fields are empty."""


class Hl7Message:
    """One message as a list of segments, rewritten to the usual delimiters if it came with others."""

    __slots__ = ("header", "segments")

    def __init__(self, data: bytes, encoding: str = "utf-8") -> None:
        """Parse the bytes, or raise `InvalidInput` if they do not begin with an MSH segment.

        MSH-18 overrides `encoding`. A byte that does not decode is kept as its hex code.
        """
        data = _trimmed(data)
        match = _HEADER.match(data)
        if match is None:
            raise InvalidInput("not-hl7", "it does not begin with an MSH segment, such as MSH|^~\\&|")
        separator = match[1]
        declared = match[0].split(separator)[17:18]  # MSH-18, if the header goes that far
        if declared:
            encoding = _CHARSETS.get(declared[0].decode("latin-1"), encoding)
        delimiters = (separator + match[2][:4]).decode()
        delimiters += DELIMITERS[len(delimiters) :]
        text = data.decode(encoding, "backslashreplace")
        if delimiters != DELIMITERS:
            text = text.translate(_to_usual(delimiters))
        if "\n" in text:  # where CR ends segments, a line feed is text unless a segment plainly follows it
            text = _LINE_FEED_BEFORE_SEGMENT.sub("\r", text) if "\r" in text else text.replace("\n", "\r")
        lines = map(str.strip, text.split("\r"))
        self.segments = [Segment(line.split("|"), delimiters) for line in lines if line]
        self.header = self.segments[0]
        self.header.fields.insert(1, "|")  # the separator itself counts as MSH-1

    def first(self, name: str) -> Segment:
        """The first segment with this name, or `ABSENT`."""
        return next((segment for segment in self.segments if segment.name == name), ABSENT)

    def every(self, name: str) -> list[Segment]:
        """All the segments with this name, in order."""
        return [segment for segment in self.segments if segment.name == name]


def split_messages(data: bytes) -> Iterator[bytes]:
    """The messages of a file or batch, with or without MLLP framing."""
    # Files may have been joined with no line end. As one message, a patient's rows could become another's.
    data = data.replace(_BOM + _USUAL_START, _USUAL_START).replace(_USUAL_START, b"\r" + _USUAL_START)
    for piece in map(_trimmed, _MESSAGE_START.split(data)):
        if piece and not piece.startswith(_BATCH_SEGMENTS):
            yield piece


def escape(text: str) -> str:
    """The text made safe for a field, with escape sequences for delimiters and control characters."""
    return text.translate(_ESCAPED)


def segment_text(name: str, fields: Mapping[int, object]) -> str:
    """A segment with these fields, which are already escaped."""
    if name == "MSH":  # its first two fields are the delimiters
        head = f"MSH{DELIMITERS}"
        first = 3
    else:
        head = name
        first = 1
    texts = (str(fields.get(number, "")) for number in range(first, max(fields) + 1))
    return "|".join([head, *texts]) + "\r"


def _trimmed(data: bytes) -> bytes:
    """The bytes without the white space, MLLP framing or byte order mark around them."""
    return data.strip(_PADDING).removeprefix(_BOM).lstrip(_PADDING)


@lru_cache(maxsize=16)
def _to_usual(delimiters: str) -> dict[int, str]:
    """A translation from a sender's delimiters to the usual ones, which are escaped where they are text."""
    literal = {ord(char): f"\\X{ord(char):02X}\\" for char in DELIMITERS}
    return literal | dict(zip(map(ord, delimiters), DELIMITERS, strict=True))
