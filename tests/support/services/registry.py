"""Apicurio Registry, from Maven Central, through its Confluent-compatible API."""

import asyncio
import shutil
import subprocess
import tarfile
import threading
import urllib.request

from . import Unavailable, free_port, wait_until
from .kafka import JARS

VERSION = "2.3.1.Final"
HOME = JARS.with_name("apicurio")
_PATH = "/apis/ccompat/v6"


def _runner():
    if not (shutil.which("java") and (HOME.is_dir() or shutil.which("mvn"))):
        raise Unavailable("Apicurio Registry needs Java 17 and Maven")
    if not HOME.is_dir():
        partial = HOME.with_suffix(".partial")
        partial.mkdir(parents=True, exist_ok=True)
        artifact = f"-Dartifact=io.apicurio:apicurio-registry-app:{VERSION}:tar.gz:all"
        subprocess.run(
            ["mvn", "-q", "-B", "dependency:copy", artifact, "-DoutputDirectory=."], cwd=partial, check=True
        )
        (download,) = partial.glob("*.tar.gz")
        with tarfile.open(download) as archive:
            archive.extractall(partial, filter="data")
        download.unlink()
        partial.rename(HOME)
    return HOME / f"apicurio-registry-app-{VERSION}-runner.jar"


class Apicurio:
    """`with Apicurio(folder) as registry:` serves at `registry.url`. It keeps its schemas in memory."""

    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.url = f"http://127.0.0.1:{self.port}{_PATH}"

    def __enter__(self):
        options = ["-Xmx300m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"]
        options += ["-Dquarkus.http.host=127.0.0.1", f"-Dquarkus.http.port={self.port}"]
        command, log = ["java", *options, "-jar", _runner()], self.folder / "registry.log"
        with log.open("a") as output:
            self.process = subprocess.Popen(command, cwd=self.folder, stdout=output, stderr=output)
        try:
            wait_until(lambda: self.process.poll() is not None or self._answers(), "the registry", 300)
            assert self.process.poll() is None, log.read_text()[-3000:]
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        try:
            with urllib.request.urlopen(f"{self.url}/subjects", timeout=30):
                return True
        except OSError:
            return False


class Gate:
    """A relay in front of a registry. While `open` is false it hangs up, and the registry keeps its schemas.

    With an `ssl` context it is where TLS ends. `heard` has what each connection sent first.
    """

    def __init__(self, registry, ssl=None):
        self.open, self.heard = True, []
        self._target, self._ssl, self._port = registry.port, ssl, free_port()
        self.url = f"http{'s' if ssl else ''}://127.0.0.1:{self._port}{_PATH}"

    def __enter__(self):
        listening, self._done = threading.Event(), threading.Event()

        async def serve():
            server = await asyncio.start_server(self._relay, "127.0.0.1", self._port, ssl=self._ssl)
            listening.set()
            await asyncio.to_thread(self._done.wait)
            server.close()

        self._thread = threading.Thread(target=asyncio.run, args=[serve()])
        self._thread.start()
        listening.wait(60)
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()

    async def _relay(self, from_client, to_client):
        async def copy(source, sink, data=b""):
            try:
                while (data := data or await source.read(65_536)) and self.open:
                    sink.write(data)
                    data = b""
            finally:
                sink.close()

        self.heard.append(first := await from_client.read(65_536))
        from_registry, to_registry = await asyncio.open_connection("127.0.0.1", self._target)
        both = copy(from_client, to_registry, first), copy(from_registry, to_client)
        await asyncio.gather(*both, return_exceptions=True)
