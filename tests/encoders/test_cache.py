"""Damage to what encoders keep in the cache, and faults in fetching weights."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from helpers import flip_a_bit

from lesion_core.encoders import loading
from lesion_core.encoders.spec import Encoder
from lesion_core.encoders.weights import add_to_cache, locate, resolve

ON_HUB = "timm:stand_in.random"
CONTENT = b"These bytes stand in for a network's weights." * 100
DIGEST = hashlib.sha256(CONTENT).hexdigest()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LESION_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_damaged_conversion_is_noticed_and_made_again(stand_in):
    encoder = Encoder(weights=resolve(str(stand_in)), size=(32, 32))
    folder = loading.converted(encoder)
    pixels = np.random.default_rng(0).integers(256, size=(2, 32, 32, 3), dtype=np.uint8)
    expected = loading.load([encoder], [], 1)[encoder.key](pixels)
    files = list(folder.iterdir())
    assert len(files) > 1
    for file in files:
        data = file.read_bytes()
        for damage in (flip_a_bit, Path.unlink):
            damage(file)
            assert not loading._is_intact(encoder)
        file.write_bytes(data)
        assert loading._is_intact(encoder)
    # As version 0.1 left it: no checksums, so nothing tells that its weights are damaged.
    (folder / "runtime.json").write_text(json.dumps({"runtime": "openvino", "error": 0}))
    (folder / "model.bin").write_bytes(bytes((folder / "model.bin").stat().st_size))
    np.testing.assert_allclose(loading.load([encoder], [], 2)[encoder.key](pixels), expected, 1e-5)


def test_a_damaged_memo_or_copy_of_a_file_is_made_again(stand_in, cache):
    weights = resolve(str(stand_in))
    (memo,) = (cache / "names").iterdir()
    other = add_to_cache(weights.architecture, CONTENT)
    for text in ("", "[]", memo.read_text().replace(weights.checksum, other.checksum)):
        memo.write_text(text)
        assert resolve(str(stand_in)) == weights
    flip_a_bit(locate(weights))
    assert locate(resolve(str(stand_in))).read_bytes() == stand_in.read_bytes()


def test_a_file_that_was_read_before_is_resolved_without_torch(stand_in):
    script = f"""
import sys
from lesion_core.encoders.weights import resolve
print(resolve({str(stand_in)!r}).checksum, "torch" in sys.modules)
"""
    expected = [resolve(str(stand_in)).checksum, "False"]
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == expected


class StandInHub(BaseHTTPRequestHandler):
    """Serves one file under every name. As a proxy, it refuses."""

    def do_HEAD(self):
        self.send_response(200)
        self.send_header("X-Repo-Commit", "1" * 40)
        self.send_header("ETag", f'"{DIGEST}"')
        self.send_header("Content-Length", str(len(CONTENT)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(CONTENT)

    def do_CONNECT(self):
        self.send_error(407)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), StandInHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def fetch(hub, tmp_path):
    """The weights' path or the error, from a new process: the hub's client reads its settings
    on import."""
    script = f"""
from lesion_core.encoders.weights import LesionError, locate, resolve
try:
    print(locate(resolve({ON_HUB!r})))
except LesionError as error:
    print(error)
"""
    clean = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
    clean = {k: v for k, v in clean.items() if not k.lower().endswith("_proxy")}
    clean |= {"HF_ENDPOINT": f"http://{hub}", "HF_HOME": str(tmp_path / "hub")}

    def run(**settings):
        command = [sys.executable, "-c", script]
        return subprocess.check_output(command, env=clean | settings, text=True).strip()

    return run


def test_a_damaged_download_is_fetched_again(fetch, tmp_path):
    path = Path(fetch())
    for settings in ({}, {"LESION_CACHE": str(tmp_path / "new cache")}):
        with path.open("r+b") as file:  # in place, so the hub's copy is damaged through the link
            file.write(bytes(100))
        path = Path(fetch(**settings))
        assert path.read_bytes() == CONTENT


@pytest.mark.parametrize("scheme", ["http", "unknown"])
def test_a_proxys_error_says_what_to_do(scheme, fetch, hub):
    message = fetch(HF_ENDPOINT=f"https://{hub}", HTTPS_PROXY=f"{scheme}://me:secret@{hub}")
    assert "HTTPS_PROXY" in message and f"{ON_HUB}@FILE" in message
    assert "secret" not in message
