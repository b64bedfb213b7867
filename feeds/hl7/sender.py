"""An MLLP client, for sample files and the simulator."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple

from ...schemas.record import InvalidInput
from ..stream import TimedRecord, paced
from .message import Hl7Message
from .mllp import END, TEST_DATA, AckCode, framed
from .simulated_messages import MessageWriter

ANSWER_TIMEOUT_S = 120
RETRIES = 12


class Answer(NamedTuple):
    """A listener's acknowledgement of one message, with any reason that it gave."""

    verdict: AckCode
    text: str


class Sender:
    """One connection to an MLLP listener. Get one from `Sender.open`."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    @asynccontextmanager
    async def open(cls, host: str, port: int, tls: ssl.SSLContext | None = None) -> AsyncIterator["Sender"]:
        """Connect for the length of the block. Raises `OSError` if the listener cannot be reached."""
        try:
            reader, writer = await asyncio.open_connection(host, port, ssl=tls)
        except OSError as error:
            raise OSError(f"cannot reach a listener at {host}:{port}: {error}") from None
        try:
            yield cls(reader, writer)
        finally:
            writer.close()

    async def send(self, messages: Sequence[bytes]) -> list[Answer]:
        """Send the messages, and return each one's last answer.

        Those that the listener asks for again are sent again, up to `RETRIES` times in all.
        """
        answers: dict[int, Answer] = {}
        waiting = list(range(len(messages)))
        for attempt in range(RETRIES):
            await asyncio.sleep(min(attempt, 1))
            self._writer.write(b"".join(framed(messages[index]) for index in waiting))
            for index in waiting:
                answers[index] = await self._read_answer()
            waiting = [index for index in waiting if answers[index].verdict is AckCode.TRY_AGAIN]
            if not waiting:
                break
        return list(answers.values())

    async def _read_answer(self) -> Answer:
        """Wait for the next acknowledgement. A code that is not known counts as a refusal."""
        try:
            async with asyncio.timeout(ANSWER_TIMEOUT_S):
                reply = Hl7Message(await self._reader.readuntil(END))
        except (asyncio.IncompleteReadError, ConnectionError, TimeoutError):
            raise OSError(
                "the listener did not answer: does it want TLS, or not allow this address?"
            ) from None
        code = reply.first("MSA").text(1)
        verdict = next((verdict for verdict in AckCode if code in verdict.value[:2]), AckCode.REFUSED)
        text = reply.first("ERR").text(8) or reply.first("MSA").text(3)
        if text == TEST_DATA:
            raise InvalidInput(
                "test-data", "these are test messages: start the listener with --accept-test-data"
            )
        return Answer(verdict, text)

    async def send_stream(self, stream: Iterable[TimedRecord], speed: float, origin: int) -> int:
        """Send simulated records as `paced` times them. Returns how many messages were accepted."""
        speaker = MessageWriter()
        sent = 0
        async for batch in paced(stream, speed, origin):
            for answer in await self.send([speaker.message(record) for _, record in batch]):
                if answer.verdict is not AckCode.ACCEPTED:
                    raise InvalidInput("refused", f"the listener refused a message: {answer.text}")
            sent += len(batch)
        return sent
