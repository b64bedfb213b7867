"""Settings, from flags, then PERIOP_* variables, then a TOML file."""

import os
import re
import tomllib
from collections import Counter
from dataclasses import astuple
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
from pydantic import Field, SecretStr, ValidationError
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from ..schemas.record import InvalidInput
from ..streams.kafka.cluster import Cluster, Topics
from .service.connections import KafkaSettings, RegistrySettings

if TYPE_CHECKING:
    from ..storage.archive import Archive
    from ..streams.engine import EngineSettings
    from ..streams.matching import MatchingSettings

T = TypeVar("T")

MIN_KEY_LENGTH = 16
_ADDRESS = re.compile(
    r"(?:(?:kafka|plaintext)://)?(?P<address>(?:[\w-]+(?:\.[\w-]+)*\.?|\[[\w:.%]+\])(?::(?P<port>\d+))?)",
    re.IGNORECASE,
)


class Settings(BaseSettings):
    """What every command needs to know of an installation: its Kafka, its archive and its secrets.

    A field is set by the variable PERIOP_FIELD, and a field of a table by PERIOP_TABLE__FIELD.
    """

    model_config = SettingsConfigDict(
        env_prefix="PERIOP_", env_nested_delimiter="__", env_ignore_empty=True, hide_input_in_errors=True
    )

    broker: str = "localhost:9092"
    prefix: str = Field("periop", min_length=1)
    topics: dict[str, str] = {}
    kafka: KafkaSettings = KafkaSettings()
    registry: RegistrySettings = RegistrySettings()
    database: SecretStr | None = None
    pseudonym_key: SecretStr | None = None
    board_password: SecretStr | None = None
    engine: dict[str, Any] = {}
    matching: dict[str, Any] = {}

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """Put variables ahead of the TOML file, whose contents come in as the constructor's arguments."""
        return env_settings, init_settings

    @classmethod
    def load(cls, file: Path | None = None, **flags: Any) -> "Settings":
        """Read the file and the variables, and lay the flags over them. A flag that is None was not given.

        Without `file`, it reads the one that PERIOP_SETTINGS names, if any.
        """
        named_file = os.environ.get("PERIOP_SETTINGS")
        if file is None and named_file:
            file = Path(named_file)
        try:
            from_file = read_toml(file, dict[str, Any]) if file else {}
            settings = cls(**from_file)
            for name, value in flags.items():
                if value is not None:
                    cls.__pydantic_validator__.validate_assignment(settings, name, value)
        except ValidationError as error:
            faults = (
                _describe_fault(".".join(map(str, fault["loc"])), fault["type"], fault["msg"])
                for fault in error.errors()
            )
            raise InvalidInput("bad-setting", f"in the settings, {'; '.join(faults)}") from None
        return settings

    def cluster(self) -> Cluster:
        """The Kafka cluster that these settings describe. They are checked, but no broker is contacted."""
        topics = self._checked_topics()
        broker = ",".join(map(_broker_address, self.broker.split(",")))
        return Cluster(
            broker=broker,
            prefix=self.prefix,
            topic_names=self.topics,
            framing=self.registry.framing(topics),
            tls=self.kafka.transport(),
            login=self.kafka.login(),
        )

    def _checked_topics(self) -> Topics:
        """Every topic's name. Each must be one that Kafka allows, and be given to no other topic."""
        unknown = self.topics.keys() - Topics.__dataclass_fields__.keys()
        if unknown:
            raise InvalidInput(
                "bad-setting", f"[topics] has no {min(unknown)}: {', '.join(Topics.__annotations__)}"
            )
        topics = Topics.named(self.prefix, **self.topics)
        for name, uses in Counter(astuple(topics)).items():
            if uses > 1:
                raise InvalidInput("bad-setting", f"{name} is named for {uses} topics: each needs its own")
            if not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", name):
                raise InvalidInput("bad-setting", f"{name!r} is no topic name: use letters, digits and . _ -")
        return topics

    def database_url(self) -> str:
        """The archive's SQLAlchemy URL, password and all. Raises `InvalidInput` if none is set."""
        if self.database is None:
            raise InvalidInput("bad-setting", "name the archive with --database or PERIOP_DATABASE")
        return self.database.get_secret_value()

    def archive(self, *, create: bool = False) -> "Archive":
        """Open the archive, and bring its tables up to date."""
        from ..storage.archive import Archive

        return Archive.open(self.database_url(), create=create)

    def key(self) -> bytes:
        """The secret that hashes patient ids. Raises `InvalidInput` if it is missing or too short."""
        key = self.pseudonym_key.get_secret_value() if self.pseudonym_key else ""
        if len(key) < MIN_KEY_LENGTH:
            raise InvalidInput(
                "bad-setting",
                f"set PERIOP_PSEUDONYM_KEY to a secret of {MIN_KEY_LENGTH} or more characters, and keep it: "
                "it hashes patient ids (openssl rand -hex 32 makes one)",
            )
        return key.encode()

    def engine_settings(self) -> "EngineSettings":
        """The `[engine]` table, checked and with its defaults filled in."""
        from ..streams.engine import EngineSettings

        return self._table("engine", EngineSettings)

    def matching_settings(self) -> "MatchingSettings":
        """The `[matching]` table, checked and with its defaults filled in."""
        from ..streams.matching import MatchingSettings

        return self._table("matching", MatchingSettings)

    def _table(self, name: str, kind: type[T]) -> T:
        try:
            return msgspec.convert(getattr(self, name), kind, strict=False)
        except msgspec.ValidationError as error:
            raise InvalidInput("bad-setting", f"[{name}]: {error}") from None


def _describe_fault(name: str, kind: str, message: str) -> str:
    """One of pydantic's errors, in words for whoever wrote the settings."""
    if kind != "extra_forbidden":
        return f"{name}: {message.removeprefix('Value error, ')}"
    last_part = name.rpartition(".")[2]
    if last_part in Settings.model_fields:
        return f"there is no {name}: {last_part} goes above the file's first [table]"
    return f"there is no {name}"


def _broker_address(text: str) -> str:
    """One broker's host and port, without any kafka:// or plaintext:// in front."""
    match = _ADDRESS.fullmatch(text.strip())
    if not match or int(match["port"] or 0) > 65_535:  # it is not quoted, since a URL may hold a password
        raise InvalidInput(
            "bad-setting",
            "write the broker as host:port, or several with commas between. TLS and a login go under [kafka]",
        )
    return match["address"]


def read_toml(file: Path, kind: type[T]) -> T:
    """Read a TOML file as a `kind`. What is wrong in it raises `InvalidInput`, which names the file."""
    try:
        return msgspec.convert(tomllib.loads(file.read_text("utf-8-sig")), kind)
    except (tomllib.TOMLDecodeError, msgspec.ValidationError, UnicodeDecodeError) as error:
        raise InvalidInput("bad-setting", f"{file}: {error}") from None
