"""The Prefect server: the one that the user's settings name, or else one of our own on loopback."""

import logging
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from lesion_core.errors import LesionError
from lesion_core.machine.folders import cache_folder, make_private

log = logging.getLogger(__name__)
_START_SECONDS = 180
# These hold credentials for the user's own server, or name storage that only it knows.
_FOR_ANOTHER_SERVER: dict[Any, Any] = {
    "api.key": None,
    "results.default_storage_block": None,
    "tasks.scheduling.default_storage_block": None,
}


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
        auth = {"PREFECT_API_AUTH_STRING": self.auth} if self.auth else {}
        return auth | {"PREFECT_API_URL": self.api}


@contextmanager
def server(home: Path | None = None, port: int = 0) -> Iterator[Server]:
    """Yield the user's Prefect server, or start one without waiting until it is ready.

    With `home`, ours keeps its history there and serves the UI. Otherwise it lasts for one run.
    """
    if url := os.environ.get("PREFECT_API_URL"):
        yield Server(url.rstrip("/"))
        return
    if url is None and (url := _url_in_settings()):
        named = Server(url.rstrip("/"))
        log.info("Using the Prefect server at %s, which Prefect's settings name.", named.shown)
        yield named
        return
    bypassed = os.environ.get("no_proxy", os.environ.get("NO_PROXY", "")).split(",")
    os.environ["no_proxy"] = ",".join(dict.fromkeys(["127.0.0.1", *bypassed])).strip(",")
    with ExitStack() as stack:
        mode = "lasting" if home else "private"
        home = home or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="lesionflow-")))
        home = home.absolute()
        for path in (home, *home.glob("prefect.db*"), home / "server.log", home / "password"):
            make_private(path)
        try:
            listener = stack.enter_context(socket.create_server(("127.0.0.1", port)))
        except OSError as error:
            raise LesionError(
                f"Cannot listen on port {port}: {error}. Give another --port."
            ) from error
        origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
        started = Server(f"{origin}/api", _auth(home), home / "server.log")
        # Prefect reads its variables in any case of letters.
        environment = {k: v for k, v in os.environ.items() if not k.upper().startswith("PREFECT_")}
        environment |= started.environment | {
            "PREFECT_HOME": str(home),
            "PREFECT_PROFILES_PATH": os.devnull,
            "PREFECT_SERVER_API_AUTH_STRING": str(started.auth),
            "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": origin,
            "PREFECT_SERVER_UI_API_URL": "/api",
        }
        arguments = [mode, str(listener.fileno()), str(cache_folder("prefect"))]
        (home / "server.log").touch(0o600)
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "lesion_tasks.server_main", *arguments],
            env=environment,
            pass_fds=[listener.fileno()],
            stdin=subprocess.PIPE,
            stdout=stack.enter_context((home / "server.log").open("wb")),
            stderr=subprocess.STDOUT,
            umask=0o077,
            start_new_session=True,  # it must outlive a Ctrl-C, to record it
        )
        listener.close()
        with process:  # closing its input stops it
            yield started


def _url_in_settings() -> str | None:
    home = Path(os.environ.get("PREFECT_HOME", "~/.prefect")).expanduser()
    profiles = os.environ.get("PREFECT_PROFILES_PATH", home / "profiles.toml")
    files = (".env", "prefect.toml", "pyproject.toml", profiles)
    if "prefect" not in sys.modules and not any(map(os.path.exists, files)):
        return None  # importing Prefect takes a second, in which our server can be starting
    from prefect.settings import get_current_settings

    return get_current_settings().api.url


@contextmanager
def for_own_server() -> Iterator[None]:
    """Disable the client settings that are meant for the user's server, while using ours."""
    from prefect.context import SettingsContext, get_settings_context

    context = get_settings_context()
    settings = context.settings.copy_with_update(_FOR_ANOTHER_SERVER)
    settings.client.custom_headers = {}  # an update would be merged with the user's
    with SettingsContext(profile=context.profile, settings=settings):
        yield


@contextmanager
def connected(running: Server) -> Iterator[None]:
    """Point Prefect's client at the server, once it answers."""
    import httpx
    from prefect import get_client
    from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, temporary_settings

    settings: dict[Any, Any] = {PREFECT_API_URL: running.api}
    settings |= {PREFECT_API_AUTH_STRING: running.auth} if running.auth else {}
    with temporary_settings(settings), for_own_server() if running.log else nullcontext():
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
            variable = "PREFECT_API_URL"
            way_out = f"unset {variable}" if os.getenv(variable) else f"set {variable} to nothing"
            raise LesionError(
                f"Cannot use the Prefect server at {running.shown} ({type(error).__name__}). Check "
                f"it and its credentials, or {way_out} to use a private one."
            ) from error
        try:
            yield
        finally:
            _flush()


def _flush() -> None:
    """Send Prefect's queued events and logs now, or its threads would wait for a stopped server."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    EventsWorker.drain_all(timeout=5)
    APILogWorker.drain_all(timeout=5)


def _auth(home: Path) -> str:
    """Read or create the server's password, as other users of this machine can reach loopback."""
    file = home / "password"
    if not file.exists() or not file.read_text():
        file.touch(0o600)
        file.write_text(f"lesion:{secrets.token_urlsafe(18)}")
    return file.read_text()
