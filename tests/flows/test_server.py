"""Which Prefect server a run uses, and who else can read it."""

import os
import sqlite3
import stat
from contextlib import closing
from importlib import metadata

import httpx
import pytest
from helpers import as_json, free_port, lesion, write_images

from lesion_core.errors import LesionError
from lesion_tasks.server import connected, for_own_server, server


def flow_runs(running):
    auth = tuple(running.auth.split(":"))
    return httpx.post(f"{running.api}/flow_runs/count", auth=auth, timeout=120).json()


def test_a_private_server_ignores_the_users_settings_and_a_spoilt_template(
    tmp_path, recipe, dask_cluster
):
    url = f"sqlite+aiosqlite:///{tmp_path}/theirs.db"
    (tmp_path / "prefect.toml").write_text(
        f'server.database.connection_url = "{url}"\nresults.default_storage_block = "s3/theirs"'
    )
    (tmp_path / "pyproject.toml").write_text(f'tool.prefect.server.database.connection_url="{url}"')
    (tmp_path / ".env").write_text(f"PREFECT_API_DATABASE_CONNECTION_URL={url}")
    (tmp_path / "cache/prefect").mkdir(parents=True)
    template = tmp_path / f"cache/prefect/empty-{metadata.version('prefect')}.db"
    with closing(sqlite3.connect(template)) as database:
        database.execute("VACUUM")
    environment = os.environ | {"LESION_CACHE": "cache", "prefect_api_database_connection_url": url}
    command = ["extract", write_images(tmp_path / "images", range(2)), "--recipe", recipe]
    command += ["-w", "w", "--scheduler", dask_cluster]
    assert as_json(*command, cwd=tmp_path, env=environment)["computed"] == 2
    assert not (tmp_path / "theirs.db").exists()
    with closing(sqlite3.connect(template)) as database:
        assert database.execute("SELECT count(*) FROM flow_run").fetchone() == (0,)


def test_the_server_that_a_profile_names_gets_the_run(
    monkeypatch, tmp_path, recipe, dask_cluster, prefect_server
):
    monkeypatch.delenv("PREFECT_API_URL")
    settings = "\n".join(f'{name}="{value}"' for name, value in prefect_server.environment.items())
    (tmp_path / "profiles.toml").write_text(f'active = "lab"\n[profiles.lab]\n{settings}')
    before = flow_runs(prefect_server)
    command = ["extract", write_images(tmp_path / "images", range(2)), "--recipe", recipe]
    command += ["-w", "w", "--scheduler", dask_cluster]
    done = lesion(*command, cwd=tmp_path, env=os.environ | {"PREFECT_HOME": str(tmp_path)})
    assert f"Using the Prefect server at {prefect_server.api}" in done.stderr
    assert flow_runs(prefect_server) == before + 1


def test_a_named_server_that_is_down_is_an_error_with_a_way_out(monkeypatch):
    from prefect.settings import temporary_settings

    monkeypatch.delenv("PREFECT_API_URL", raising=False)
    away = f"http://127.0.0.1:{free_port()}/api"
    with temporary_settings({"api.url": away, "client.max_retries": 0}):
        with (
            pytest.raises(LesionError, match="set PREFECT_API_URL to nothing"),
            server() as running,
            connected(running),
        ):
            pass
        monkeypatch.setenv("PREFECT_API_URL", "")
        with server() as running:
            assert running.api != away


def test_our_server_gets_no_credentials_of_another(monkeypatch):
    from prefect.settings import get_current_settings, temporary_settings

    monkeypatch.setenv("PREFECT_API_KEY", "theirs")
    with temporary_settings({"api.key": "theirs", "client.custom_headers": {"Token": "theirs"}}):
        with for_own_server():
            settings = get_current_settings()
            assert (settings.api.key, settings.client.custom_headers) == (None, {})
        assert get_current_settings().client.custom_headers == {"Token": "theirs"}


def test_a_history_that_was_open_to_others_is_closed(tmp_path):
    files = [tmp_path / name for name in ("prefect.db", "server.log", "password")]
    for file in files:
        file.touch()
        file.chmod(0o644)
    tmp_path.chmod(0o755)
    with server(tmp_path):
        assert [stat.S_IMODE(path.stat().st_mode) for path in files] == [0o600] * 3
        assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o700
