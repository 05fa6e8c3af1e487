"""The Prefect server: the one in `PREFECT_API_URL`, or else one of our own on loopback."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from lesion_core.errors import LesionError

_START_SECONDS = 180


class Server(NamedTuple):
    api: str
    auth: str | None = None  # "user:password", for a server of our own
    log: Path | None = None

    @property
    def shown(self) -> str:
        """The address without any credentials."""
        url = urlsplit(self.api)
        return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"

    @property
    def environment(self) -> dict[str, str]:
        own = {"PREFECT_API_AUTH_STRING": self.auth} if self.auth else {}
        return own | {"PREFECT_API_URL": self.api}


@contextmanager
def server(home: Path | None = None, port: int = 0) -> Iterator[Server]:
    """With a `home` our server keeps its history there and serves the UI; else it is private to
    one run. This returns before the server is ready, so that other things can start meanwhile."""
    if url := os.environ.get("PREFECT_API_URL"):
        yield Server(url.rstrip("/"))
        return
    os.environ["no_proxy"] = ",".join(
        dict.fromkeys(
            ["127.0.0.1", *os.environ.get("no_proxy", os.environ.get("NO_PROXY", "")).split(",")]
        )
    ).strip(",")
    with ExitStack() as stack:
        mode = "lasting" if home else "private"
        home = home or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="lesionflow-")))
        try:
            listener = stack.enter_context(socket.create_server(("127.0.0.1", port)))
        except OSError as error:
            raise LesionError(
                f"Cannot listen on port {port}: {error}. Give another --port."
            ) from error
        origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
        own = Server(f"{origin}/api", _auth(home), home / "server.log")
        environment = {k: v for k, v in os.environ.items() if not k.startswith("PREFECT_")}
        environment |= own.environment | {
            "PREFECT_HOME": str(home),
            "PREFECT_SERVER_API_AUTH_STRING": str(own.auth),
            "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": origin,
            "PREFECT_SERVER_UI_API_URL": "/api",
        }
        command = [
            sys.executable,
            "-P",
            "-m",
            "lesion_tasks.server_main",
            mode,
            str(listener.fileno()),
        ]
        process = subprocess.Popen(
            command,
            env=environment,
            pass_fds=[listener.fileno()],
            stdin=subprocess.PIPE,
            stdout=stack.enter_context((home / "server.log").open("wb")),
            stderr=subprocess.STDOUT,
            start_new_session=True,  # it must outlive a Ctrl-C, to record it
        )
        listener.close()
        with process:  # closing its input stops it
            yield own


@contextmanager
def connected(running: Server) -> Iterator[None]:
    """Point Prefect's client at the server, once it answers."""
    import httpx
    from prefect import get_client
    from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, temporary_settings

    settings: dict[Any, Any] = {PREFECT_API_URL: running.api}
    settings |= {PREFECT_API_AUTH_STRING: running.auth} if running.auth else {}
    with temporary_settings(settings):
        try:
            if running.log:
                httpx.get(f"{running.api}/health", timeout=_START_SECONDS, verify=False)
            else:
                with get_client(sync_client=True) as client:
                    client.read_flows(limit=1)
        except (httpx.HTTPError, httpx.InvalidURL, RuntimeError) as error:
            if running.log:
                cause = running.log.read_text(errors="replace").strip().rpartition("\n")[2]
                raise LesionError(f"Prefect's server did not start: {cause or error}") from error
            raise LesionError(
                f"Cannot use the Prefect server at {running.shown} ({type(error).__name__}). Check "
                "it and its credentials, or unset PREFECT_API_URL to use a private one."
            ) from error
        try:
            yield
        finally:
            _flush()


def _flush() -> None:
    """Prefect sends events and logs from threads, which would wait for a server that is gone."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    EventsWorker.drain_all(timeout=5)
    APILogWorker.drain_all(timeout=5)


def _auth(home: Path) -> str:
    """Other users of this machine can reach loopback too."""
    file = home / "password"
    if not file.exists() or not file.read_text():
        file.touch(0o600)
        file.write_text(f"lesion:{secrets.token_urlsafe(18)}")
    return file.read_text()
