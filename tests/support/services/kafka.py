"""Apache Kafka in KRaft mode, from Maven Central's jars."""

import base64
import shutil
import subprocess
import uuid
from pathlib import Path

import trustme
from cryptography.hazmat.primitives import serialization

from . import Unavailable, free_port, listening, wait_until

JARS = Path(__file__).parents[3] / "build" / "kafka"


def java(main, *arguments, heap="512m"):
    if not (shutil.which("java") and (JARS.is_dir() or shutil.which("mvn"))):
        raise Unavailable("Apache Kafka needs Java 17 and Maven")
    if not JARS.is_dir():
        pom, partial = Path(__file__).with_name("pom.xml"), JARS.with_suffix(".partial")
        goal = ["dependency:copy-dependencies", f"-DoutputDirectory={partial}"]
        subprocess.run(["mvn", "-q", "-B", "-f", pom, *goal], check=True)
        partial.rename(JARS)
    options = [f"-Xmx{heap}", "-XX:+UseSerialGC", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]
    return ["java", *options, "-cp", f"{JARS}/*", main, *map(str, arguments)]


class Broker:
    """One node, both broker and controller."""

    def __init__(self, folder, port, config):
        self.folder, self.port, self.process = folder, port, None
        folder.mkdir(parents=True)
        self.properties = folder / "server.properties"
        self.properties.write_text("".join(f"{name}={value}\n" for name, value in config.items()))

    def start(self):
        with (self.folder / "server.log").open("a") as log:
            self.process = subprocess.Popen(java("kafka.Kafka", self.properties), stdout=log, stderr=log)

    def wait(self):
        wait_until(lambda: self.process.poll() is not None or listening(self.port), "Kafka")
        assert self.process.poll() is None, (self.folder / "server.log").read_text()[-3000:]

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()


class Kafka:
    """`with Kafka(folder) as kafka:` serves at `kafka.address`. `config` overrides server properties."""

    def __init__(self, folder, brokers=1, config=None, format_options=(), protocol="PLAINTEXT"):
        ports = [(free_port(), free_port(), free_port()) for _ in range(brokers)]
        self.format_options = format_options
        self.address = ",".join(f"127.0.0.1:{port}" for port, _, _ in ports)
        self.brokers = []
        protocols = f"CLIENT:{protocol},INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT"
        for node, (port, internal, controller) in enumerate(ports):
            listeners = f"CLIENT://127.0.0.1:{port},INTERNAL://127.0.0.1:{internal}"
            properties = {
                "process.roles": "broker,controller",
                "node.id": node,
                "controller.quorum.voters": ",".join(f"{i}@127.0.0.1:{p[2]}" for i, p in enumerate(ports)),
                "listeners": f"{listeners},CONTROLLER://127.0.0.1:{controller}",
                "advertised.listeners": listeners,
                "listener.security.protocol.map": protocols,
                "inter.broker.listener.name": "INTERNAL",
                "controller.listener.names": "CONTROLLER",
                "log.dirs": folder / str(node) / "data",
                "auto.create.topics.enable": "false",
                "group.initial.rebalance.delay.ms": 0,
                "group.min.session.timeout.ms": 1000,
                "log.cleaner.dedupe.buffer.size": 16 * 2**20,
                "offsets.topic.num.partitions": 3,
                "offsets.topic.replication.factor": brokers,
                "transaction.state.log.num.partitions": 1,
                "transaction.state.log.replication.factor": brokers,
                "transaction.state.log.min.isr": 1,
            }
            self.brokers.append(Broker(folder / str(node), port, properties | (config or {})))

    def __enter__(self):
        cluster_id = base64.urlsafe_b64encode(b"p" + uuid.uuid4().bytes[1:]).decode().rstrip("=")
        try:
            for broker in self.brokers:
                arguments = "format", "-t", cluster_id, "-c", broker.properties, *self.format_options
                subprocess.run(java("kafka.tools.StorageTool", *arguments), check=True, capture_output=True)
                broker.start()
            for broker in self.brokers:
                broker.wait()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for broker in self.brokers:
            broker.kill()


class SecureKafka(Kafka):
    """It demands TLS, a client certificate and a login. `settings` are the PERIOP_* values that get in."""

    USER, PASSWORD = "periop", "a-password-for-the-tests"

    def __init__(self, folder):
        authority = trustme.CA()
        ca, server, client = (folder / f"{name}.pem" for name in ("ca", "server", "client"))
        authority.cert_pem.write_to_path(ca)
        authority.issue_cert("periop").private_key_and_cert_chain_pem.write_to_path(client)
        issued = authority.issue_cert("127.0.0.1")
        key = serialization.load_pem_private_key(issued.private_key_pem.bytes(), None)
        form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        server.write_bytes(key.private_bytes(*form) + issued.cert_chain_pems[0].bytes())
        modules = "org.apache.kafka.common.security"
        scram = f"{modules}.scram.ScramLoginModule required;"
        plain = f'{modules}.plain.PlainLoginModule required user_{self.USER}="{self.PASSWORD}";'
        listener = {
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": server,
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": ca,
            "ssl.client.auth": "required",
            "sasl.enabled.mechanisms": "SCRAM-SHA-512,SCRAM-SHA-256,PLAIN",
            "scram-sha-512.sasl.jaas.config": scram,
            "scram-sha-256.sasl.jaas.config": scram,
            "plain.sasl.jaas.config": plain,
        }
        users = [
            f"--add-scram=SCRAM-SHA-{bits}=[name={self.USER},password={self.PASSWORD}]" for bits in (256, 512)
        ]
        config = {f"listener.name.client.{name}": value for name, value in listener.items()}
        super().__init__(folder, config=config, format_options=users, protocol="SASL_SSL")
        self.settings = {"ca_file": ca, "cert_file": client, "username": self.USER, "password": self.PASSWORD}
