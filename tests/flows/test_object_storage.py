import io
import os
import subprocess
import sys
import zipfile

import httpx
import numpy as np
import pyarrow.parquet as pq
import pytest
import s3fs
import zarr
from helpers import (
    extract_here,
    free_port,
    jpeg,
    lesion,
    listens,
    wait_for,
    write_images,
    write_labels,
)

from lesion_core.catalog.listing import list_files
from lesion_core.errors import LesionError
from lesion_core.pipeline.upkeep.forget import forget
from lesion_core.pipeline.upkeep.gc import collect_garbage
from lesion_core.pipeline.upkeep.status import status
from lesion_core.pipeline.upkeep.verify import verify
from lesion_core.store.folder import Folder
from lesion_core.use.export import Features
from lesion_core.use.prediction import predict

SECRET = "dummy-secret-that-must-stay-unseen"
IMAGES, WORKSPACE = "s3://lab/images [2024]", "s3://lab/workspace"


@pytest.fixture
def bucket(monkeypatch):
    port = free_port()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()  # each remembers its server's address
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_for(lambda: listens(port))
            (own := Folder("s3://lab")).fs.mkdir("lab")
            yield own
        finally:
            server.kill()


def test_the_whole_job_on_object_storage(bucket, tmp_path, recipe, prefect_server):
    images = Folder(IMAGES)
    for path in write_images(tmp_path / "images", range(45)).iterdir():
        images.write(path.name, path.read_bytes())
    bucket.write("labels.csv", write_labels(tmp_path / "labels.csv", range(45)).read_bytes())
    said = []

    def run(*arguments):
        command = ["run", *arguments, "-w", WORKSPACE, "--workers", 1]
        done = lesion(*command, env=os.environ | prefect_server.environment)
        said.append(done.stdout + done.stderr)
        return done.stdout

    assert "45 computed" in run(IMAGES, "--labels", "s3://lab/labels.csv", "--recipe", recipe)
    assert "0 computed, 45 reused" in run()
    images.write("new.jpg", jpeg(99))
    assert "1 computed, 45 reused" in run()

    assert predict(f"{IMAGES}/new.jpg", WORKSPACE).csv().startswith(b"image,prediction")
    features = Features(WORKSPACE)
    for name in ("out.parquet", "out.zarr", "out.zarr"):  # an export replaces an earlier one
        features.export(bucket.url_of(name))
    assert len(pq.read_table(io.BytesIO(bucket.read("out.parquet")))) == 46
    assert (zarr.open_group("s3://lab/out.zarr")["whole"][:] == features.numpy("whole")).all()
    assert not [name for name in bucket.tree() if name.startswith(".")]
    assert collect_garbage(WORKSPACE)["merged_parts"]
    assert forget(WORKSPACE, ["new"])["forgotten"] == 1
    assert set(status(WORKSPACE)["features"].values()) == {45}
    assert verify(WORKSPACE)["ok"]

    auth = tuple(prefect_server.auth.split(":"))
    for kind in ("flow_runs", "task_runs", "logs", "artifacts"):
        answer = httpx.post(f"{prefect_server.api}/{kind}/filter", auth=auth, timeout=120)
        said.append(answer.raise_for_status().text)
    assert WORKSPACE in said[3] and SECRET not in "".join(said)
    assert not any(SECRET.encode() in data for data in bucket.read_many(bucket.tree()).values())


def test_listing_a_zip_fetches_about_its_size(bucket, monkeypatch):
    random, file = np.random.default_rng(0), io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for number in range(200):
            archive.writestr(f"{number}.jpg", random.bytes(60_000))
    bucket.write("images.zip", file.getvalue())
    fetched, call = [], type(bucket.fs)._call_s3

    async def counting(self, method, *arguments, **options):
        answer = await call(self, method, *arguments, **options)
        fetched.append(answer["ContentLength"] if method == "get_object" else 0)
        return answer

    monkeypatch.setattr(type(bucket.fs), "_call_s3", counting)
    assert len({own.content for own in list_files(["s3://lab/images.zip"]).files}) == 200
    assert 1 <= sum(fetched) / len(file.getvalue()) < 1.05


def test_folder_markers_and_odd_keys_work(bucket, recipe):
    """A storage console makes a folder by storing an empty object whose key ends in a slash."""
    names = ["a::b.jpg", "sub/why?.jpg", "sub/#1 100%.jpg"]
    for key in ("study::1/", "in::box/", "in::box/sub/", "in::box/empty/", "f::1.zarr/"):
        bucket.fs.call_s3("put_object", Bucket="lab", Key=key)
    for number, name in enumerate(names):
        bucket.write(f"in::box/{name}", jpeg(number))
    result = extract_here("s3://lab/study::1/", "s3://lab/in::box/", recipe=recipe)
    assert (result["computed"], result["failed"], result["skipped"]) == (3, [], {})
    assert extract_here("s3://lab/study::1", "s3://lab/in::box/sub/why?.jpg")["reused"] == 3
    bucket.write("study::1/results/mine.csv", b"mine")
    for name in ("f::1.zarr", "f::1.zarr", "f::1.parquet", "f::1.parquet"):
        Features("s3://lab/study::1").export(bucket.url_of(name))
    assert forget("s3://lab/study::1", ["a::b"])["forgotten"] == 1
    assert verify("s3://lab/study::1")["ok"] and bucket.read("study::1/results/mine.csv")


def test_credentials_in_a_location_are_refused_unseen():
    with pytest.raises(LesionError, match="holds credentials") as refusal:
        Folder(f"s3://dummy:{SECRET}@lab/workspace")
    assert SECRET not in str(refusal.value)
