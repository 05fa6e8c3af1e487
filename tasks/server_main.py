"""Run Prefect's server on an inherited socket, until the parent closes standard input or dies."""

import asyncio
import os
import shutil
import socket
import sqlite3
import sys
import threading
import uuid
from contextlib import closing
from importlib import metadata
from pathlib import Path

from lesion_core.machine.processes import collect_less_often

_STOP_SECONDS = 10


def main(mode: str, descriptor: str, templates: str) -> None:
    home, private = Path(os.environ["PREFECT_HOME"]), mode == "private"
    collect_less_often()
    # Prefect reads prefect.toml, pyproject.toml and .env from the current folder.
    (empty := home / "empty").mkdir(exist_ok=True)
    os.chdir(empty)
    stopping = threading.Event()
    threading.Thread(target=_watch, args=(home, private, stopping), daemon=True).start()
    # Migrating an empty database takes seconds, so it is done once and copied.
    template = Path(templates, f"empty-{metadata.version('prefect')}.db")
    if copied := not (home / "prefect.db").exists() and _is_sound(template):
        shutil.copyfile(template, home / "prefect.db")
    os.environ["PREFECT_SERVER_REGISTER_BLOCKS_ON_START"] = "false"
    os.environ["PREFECT_SERVER_DATABASE_MIGRATE_ON_START"] = str(not (private and copied))
    os.environ["PREFECT_SERVER_UI_STATIC_DIRECTORY"] = str(home / "ui")

    import uvicorn
    from prefect.server.api.server import create_app

    if private and not copied:
        _make_template(home / "prefect.db", template)
    # A private server only records states, so needs none of the background services.
    config = uvicorn.Config(
        create_app(ephemeral=private, final=True),
        lifespan="off" if private else "on",
        log_level="warning",
    )
    server = uvicorn.Server(config)

    def stop() -> None:
        stopping.wait()
        server.should_exit = True

    threading.Thread(target=stop, daemon=True).start()
    server.run(sockets=[socket.socket(fileno=int(descriptor))])


def _watch(home: Path, private: bool, stopping: threading.Event) -> None:
    os.read(0, 1)
    if private:
        shutil.rmtree(home, ignore_errors=True)
    else:
        stopping.set()
        threading.Event().wait(_STOP_SECONDS)
    os._exit(0)


def _is_sound(template: Path) -> bool:
    """Whether a template is intact, migrated and unused. Version 0.1.0 could leave an empty one."""
    try:
        with closing(sqlite3.connect(f"{template.as_uri()}?immutable=1", uri=True)) as database:
            queries = "PRAGMA quick_check", "SELECT count(*) FROM flow_run"
            return [database.execute(query).fetchone()[0] for query in queries] == ["ok", 0]
    except sqlite3.Error:
        return False


def _make_template(database: Path, template: Path) -> None:
    from prefect.server.database import provide_database_interface

    asyncio.run(provide_database_interface().create_db())
    aside = template.with_name(f".{uuid.uuid4().hex}.tmp")
    with closing(sqlite3.connect(database)) as source, closing(sqlite3.connect(aside)) as copy:
        source.backup(copy)
    aside.replace(template)


if __name__ == "__main__":
    main(*sys.argv[1:])
