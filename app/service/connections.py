"""The settings that say how to reach Kafka and a schema registry."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, FilePath, SecretStr, model_validator

from ...schemas import wire
from ...schemas.his import HisEvent
from ...schemas.outputs import AlertEvent, RiskEvent
from ...schemas.record import InvalidInput, Record
from ...schemas.vitals import VitalsSample
from ...streams.kafka.cluster import Login, Tls, Topics

_SUBJECT_PATTERNS = {
    "topic": "{topic}-value",
    "record": "periop.{record}",
    "topic-record": "{topic}-periop.{record}",
}
"""By the registry's subject name strategy."""


class _Credentials(BaseModel):
    """The certificates and the login that Kafka and a schema registry can each be given."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    ca_file: FilePath | None = None
    cert_file: FilePath | None = None
    key_file: FilePath | None = None
    key_password: SecretStr | None = None
    username: str | None = None
    password: SecretStr | None = None

    @model_validator(mode="after")
    def _check_pairs(self) -> Self:
        if (self.username is None) != (self.password is None):
            raise ValueError("username and password go together")
        if (self.key_file or self.key_password) and not self.cert_file:
            raise ValueError("a key needs its cert_file")
        return self

    def _tls(self) -> Tls:
        tls = Tls(self.ca_file, self.cert_file, self.key_file, _revealed(self.key_password))
        tls.context()  # so that a bad file is reported now
        return tls


class KafkaSettings(_Credentials):
    """The `[kafka]` table: TLS and a SASL login for the brokers."""

    tls: bool | None = None
    """On if anything else here is set, so that no password goes out in the clear by oversight."""
    sasl: Literal["SCRAM-SHA-512", "SCRAM-SHA-256", "PLAIN"] = "SCRAM-SHA-512"

    @model_validator(mode="after")
    def _check_consistent(self) -> Self:
        if "sasl" in self.model_fields_set and self.username is None:
            raise ValueError("sasl needs a username and a password")
        if self.tls is False and (self.ca_file or self.cert_file):
            raise ValueError("tls is off, but a certificate is named")
        return self

    def transport(self) -> Tls | None:
        """The TLS to connect with, or None for plain text."""
        encrypted = bool(self.model_fields_set) if self.tls is None else self.tls
        return self._tls() if encrypted else None

    def login(self) -> Login | None:
        """The SASL login, or None if no user is named."""
        if not self.username:
            return None
        return Login(self.sasl, self.username, _revealed(self.password) or "")


class RegistrySettings(_Credentials):
    """The `[registry]` table: a Confluent schema registry, which is used only if `url` is set."""

    url: str | None = None
    token: SecretStr | None = None
    auto_register: bool = False
    subjects: Literal["topic", "record", "topic-record"] = "topic"

    @model_validator(mode="after")
    def _check_url(self) -> Self:
        if self.url is None and self.model_fields_set:
            raise ValueError("url is missing")
        if self.url and "@" in self.url:
            raise ValueError("the url appears in messages: give its credentials as username and password")
        return self

    def framing(self, topics: Topics) -> wire.Framing:
        """How a message names its schema: by the registry's id, or else by Avro's single-object header."""
        if not self.url:
            return wire.SINGLE_OBJECT
        from ...schemas.registry import Registry

        written: dict[type[Record], list[str]] = {
            VitalsSample: [topics.vitals],
            HisEvent: [topics.his],
            RiskEvent: [topics.pain_risk, topics.surgical_risk],
            AlertEvent: [topics.alerts],
        }
        pattern = _SUBJECT_PATTERNS[self.subjects]
        subjects = {
            kind: [pattern.format(topic=topic, record=kind.__name__) for topic in names]
            for kind, names in written.items()
        }
        try:
            return Registry(self._client_options(), subjects, auto_register=self.auto_register)
        except ValueError as error:
            raise InvalidInput("bad-setting", f"[registry]: {error}") from None

    def _client_options(self) -> dict[str, Any]:
        """The settings that were given, under the names that Confluent's registry client has for them."""
        tls = self._tls()
        options = {
            "url": self.url,
            "ssl.ca.location": tls.ca_file,
            "ssl.certificate.location": tls.cert_file,
            "ssl.key.location": tls.key_file,
            "ssl.key.password": tls.key_password,
            "basic.auth.user.info": self.username and f"{self.username}:{_revealed(self.password)}",
        }
        given = {name: str(value) for name, value in options.items() if value}
        if self.token:
            given |= {
                "bearer.auth.credentials.source": "STATIC_TOKEN",
                "bearer.auth.logical.cluster": "periop",
                "bearer.auth.token": self.token.get_secret_value(),
            }
        return given


def _revealed(secret: SecretStr | None) -> str | None:
    return secret.get_secret_value() if secret else None
