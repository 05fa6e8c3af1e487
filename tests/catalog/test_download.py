import io
import random
import threading
import zipfile
import zlib
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from lesion_core.catalog import download as module
from lesion_core.catalog.download import download
from lesion_core.errors import LesionError

IMAGES = "ISIC_2019_Training_Input.zip"
TABLE = b"image,label\nISIC_0000000,NV\n"
PAGE = b"\n<!DOCTYPE html><html>We have moved</html>"


def archive(seed=0):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as file:
        file.writestr(zipfile.ZipInfo("a.jpg"), random.Random(seed).randbytes(100_000))
    return out.getvalue()


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        site = self.server.site
        body = site.zip if self.path.endswith(".zip") else site.table
        tag, start = f'"{zlib.crc32(body)}"', 0
        if site.ranges and self.headers.get("If-Range", tag) == tag:
            start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.send_response(site.status or (416 if start >= len(body) else 206 if start else 200))
        if start:
            span = "*" if start >= len(body) else f"{start}-{len(body) - 1}"
            self.send_header("Content-Range", f"bytes {span}/{len(body)}")
        if site.tags:
            self.send_header("ETag", tag)
        self.send_header("Content-Length", str(len(body[start:])))
        self.end_headers()
        return body[start:]

    def do_GET(self):
        site, body = self.server.site, self.do_HEAD()
        if self.path.endswith(".zip"):
            body = body[: site.cuts.pop(0)] if site.cuts else body
            site.sent.append(len(body))
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(module, "_PAUSES", (0,))
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        server.site = SimpleNamespace(
            zip=archive(), table=TABLE, ranges=True, tags=True, status=None, cuts=[], sent=[]
        )
        server.site.get = lambda name="isic2019", **options: download(
            name, tmp_path, base_url=url, **options
        )
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.site
        server.shutdown()


def test_files_arrive_once_and_the_next_command_names_them(site, tmp_path):
    seen = []
    argv = site.get(progress=lambda *report: seen.append(report))
    labels, metadata = (f"ISIC_2019_Training_{kind}.csv" for kind in ("GroundTruth", "Metadata"))
    assert argv == [
        *("lesion", "run", str(tmp_path / IMAGES)),
        *("--labels", str(tmp_path / labels), "--metadata", str(tmp_path / metadata)),
        *("-w", str(tmp_path / "isic2019-workspace")),
    ]
    files = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert files == {IMAGES: site.zip, labels: TABLE, metadata: TABLE}
    assert seen[-1] == (IMAGES, len(site.zip), len(site.zip))
    site.status = 500
    assert site.get() == argv


def test_2017_brings_masks_and_its_recipe(site):
    argv = site.get("isic2017")
    assert zipfile.is_zipfile(argv[argv.index("--masks") + 1])
    assert argv[argv.index("--recipe") + 1] == "two-step-2024"


@pytest.mark.parametrize("tags", [True, False])
def test_cut_connections_move_no_byte_twice(site, tmp_path, tags):
    site.tags, site.cuts = tags, [10_000] * 5
    site.get()
    assert (tmp_path / IMAGES).read_bytes() == site.zip
    assert sum(site.sent) == len(site.zip)


@pytest.mark.parametrize("change", [None, "new file", "no ranges"])
def test_a_later_run_resumes_only_where_that_is_safe(site, tmp_path, change):
    site.cuts = [30_000, 0, 0]
    with pytest.raises(LesionError, match="could not be fetched"):
        site.get()
    assert not (tmp_path / IMAGES).exists()
    site.zip, site.ranges = archive(change == "new file"), change != "no ranges"
    site.get()
    assert (tmp_path / IMAGES).read_bytes() == site.zip
    assert site.sent[-1] == len(site.zip) - (0 if change else 30_000)


def test_a_server_that_always_cuts_and_ignores_ranges_is_given_up(site):
    site.ranges, site.cuts = False, [30_000] * 20
    with pytest.raises(LesionError, match="could not be fetched"):
        site.get()
    assert len(site.sent) == 3


@pytest.mark.parametrize("excess", [b"", b"more"])
def test_a_run_killed_before_the_rename(site, tmp_path, excess):
    (tmp_path / f"{IMAGES}.part").write_bytes(site.zip + excess)
    site.get()
    assert (tmp_path / IMAGES).read_bytes() == site.zip
    assert sum(site.sent) == (len(site.zip) if excess else 0)


@pytest.mark.parametrize(
    ("setting", "value", "message"),
    [
        ("zip", PAGE, "web page"),
        ("table", PAGE, "web page"),
        ("zip", archive()[:-50], "not a whole zip"),
        ("zip", archive()[:500] + bytes(9) + archive()[509:], "a.jpg in it fails its checksum"),
        ("table", b"Access denied", "not the expected table"),
        ("status", 404, "404 Not Found"),
        ("status", 503, "503 Service Unavailable"),
    ],
    ids=lambda value: "bytes" if isinstance(value, bytes) else None,
)
def test_a_bad_answer_is_named_and_not_kept(site, tmp_path, setting, value, message):
    setattr(site, setting, value)
    with pytest.raises(LesionError, match=message):
        site.get()
    assert all(p.suffix == ".csv" and p.read_bytes() == TABLE for p in tmp_path.iterdir())


def test_a_broken_file_of_the_users_is_reported_and_left(site, tmp_path):
    (tmp_path / IMAGES).write_bytes(site.zip[:100])
    with pytest.raises(LesionError, match="already there"):
        site.get()
    assert (tmp_path / IMAGES).read_bytes() == site.zip[:100]


def test_space_is_checked_before_anything_moves(site, tmp_path, monkeypatch):
    monkeypatch.setattr(module.shutil, "disk_usage", lambda _: SimpleNamespace(free=50_000))
    with pytest.raises(LesionError, match="MB free"):
        site.get()
    assert not list(tmp_path.iterdir())


def test_mistaken_arguments(site, tmp_path):
    with pytest.raises(LesionError, match="isic2019 or isic2017"):
        site.get("ham")
    with pytest.raises(LesionError, match="Check --base-url"):
        download("isic2019", tmp_path, base_url="no-scheme")
