"""Download the training data of the ISIC challenges, resuming after a lost connection."""

import re
import shutil
import time
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import httpx

from lesion_core.errors import LesionError

OFFICIAL = "https://isic-archive.s3.amazonaws.com/challenges/"
# Seconds to wait after each attempt in a row that brought no new bytes.
_PAUSES = (0.5, 2.0, 5.0)

Progress = Callable[[str, int, int | None], None]


class Dataset(NamedTuple):
    """`files` maps `images`, or an option of `lesion run`, to a path under the base address."""

    title: str
    licence: str
    credit: str
    files: dict[str, str]
    options: tuple[str, ...] = ()


DATASETS = {
    "isic2019": Dataset(
        title="ISIC 2019 training set: 25,331 images in 8 classes",
        licence="CC BY-NC 4.0 (no commercial use)",
        credit="HAM10000: ViDIR Group, Department of Dermatology, Medical University of Vienna "
        "(Tschandl et al., Sci Data 5:180161, 2018). BCN_20000: Department of Dermatology, "
        "Hospital Clínic de Barcelona (Hernández-Pérez et al., Sci Data 11:641, 2024). "
        "MSK: Codella et al., arXiv:1710.05006.",
        files={
            "images": "2019/ISIC_2019_Training_Input.zip",
            "--labels": "2019/ISIC_2019_Training_GroundTruth.csv",
            "--metadata": "2019/ISIC_2019_Training_Metadata.csv",
        },
    ),
    "isic2017": Dataset(
        title="ISIC 2017 training set: 2,000 images in 3 classes, with expert masks",
        licence="CC0",
        credit="Codella et al., arXiv:1710.05006.",
        files={
            "images": "2017/ISIC-2017_Training_Data.zip",
            "--labels": "2017/ISIC-2017_Training_Part3_GroundTruth.csv",
            "--masks": "2017/ISIC-2017_Training_Part1_GroundTruth.zip",
        },
        options=("--recipe", "two-step-2024"),
    ),
}


class _Interrupted(Exception):
    """A transfer failed in a way that a retry may fix."""


def download(
    name: str, folder: Path, *, base_url: str = OFFICIAL, progress: Progress | None = None
) -> list[str]:
    """Download a data set's missing files into `folder`, and return the command to train on it.

    `progress` receives a file's name, the bytes of it held so far, and its size if known.
    """
    if name not in DATASETS:
        raise LesionError(f"No data set is named {name!r}. Choose {' or '.join(DATASETS)}.")
    dataset = DATASETS[name]
    targets = {role: folder / Path(path).name for role, path in dataset.files.items()}
    urls = {targets[role]: f"{base_url.rstrip('/')}/{path}" for role, path in dataset.files.items()}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Tables first, so that a wrong address shows before gigabytes are downloaded.
        missing = sorted((t for t in urls if not _is_complete(t)), key=lambda t: t.suffix)
        # Byte ranges and lengths must count the file itself, not a compressed form of it.
        headers = {"Accept-Encoding": "identity"}
        with httpx.Client(headers=headers, follow_redirects=True, timeout=30) as client:
            _require_space(folder, sum(_remaining_bytes(client, urls[t], t) for t in missing))
            for target in missing:
                _fetch(client, urls[target], target, progress or (lambda *_: None))
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise LesionError(f"{base_url} cannot be used ({error}). Check --base-url.") from error
    except OSError as error:
        raise LesionError(
            f"{folder} cannot be written ({error}). Make room there or choose another folder."
        ) from error
    images = str(targets.pop("images"))
    inputs = [word for option, target in targets.items() for word in (option, str(target))]
    workspace = str(folder / f"{name}-workspace")
    return ["lesion", "run", images, *inputs, *dataset.options, "-w", workspace]


def _partial_files(target: Path) -> tuple[Path, Path]:
    """The unfinished download, and the file that holds its ETag or modification date."""
    return Path(f"{target}.part"), Path(f"{target}.part.version")


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _is_complete(target: Path) -> bool:
    # A download is verified before it gets this name, but the user may have put a file here.
    if target.exists() and (fault := _fault(target, target.name, checksums=False)):
        raise LesionError(f"{target} is already there, but {fault}. Remove it and try again.")
    return target.exists()


def _fault(path: Path, name: str, *, checksums: bool) -> str | None:
    if name.endswith(".zip"):
        try:
            with zipfile.ZipFile(path) as archive:
                damaged = archive.testzip() if checksums else None
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            return f"it is not a whole zip file ({error})"
        return damaged and f"{damaged} in it fails its checksum"
    # Imported late, so that naming the data sets does not load pandas.
    from lesion_core.catalog.tables import read_table

    try:
        read_table(path.read_bytes(), name)
    except LesionError as error:
        return f"it is not the expected table ({error})"
    return None


def _remaining_bytes(client: httpx.Client, url: str, target: Path) -> int:
    try:
        response = client.head(url)
    except httpx.TransportError:
        return 0
    length = _length(response) if response.is_success else None
    return max((length or 0) - _size(_partial_files(target)[0]), 0)


def _length(response: httpx.Response) -> int | None:
    text = response.headers.get("Content-Length", "")
    return int(text) if text.isdecimal() and "Content-Encoding" not in response.headers else None


def _require_space(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise LesionError(
            f"The download needs {needed / 1e6:,.0f} MB more, and {folder} has "
            f"{free / 1e6:,.0f} MB free. Make room there or choose another folder."
        )


def _fetch(client: httpx.Client, url: str, target: Path, progress: Progress) -> None:
    part, version = _partial_files(target)
    pauses, furthest = iter(_PAUSES), _size(part)
    while True:
        try:
            _transfer(client, url, target, progress)
            break
        except httpx.UnsupportedProtocol:
            raise
        except (httpx.TransportError, _Interrupted) as error:
            if _size(part) > furthest:
                pauses, furthest = iter(_PAUSES), _size(part)
            elif (pause := next(pauses, None)) is not None:
                time.sleep(pause)
            else:
                raise LesionError(
                    f"{url} could not be fetched ({error}). Check the connection and run the "
                    "command again, which keeps what has arrived, or name a mirror with --base-url."
                ) from error
    fault = _fault(part, target.name, checksums=True)
    version.unlink(missing_ok=True)
    if fault:
        part.unlink()
        raise LesionError(
            f"{url} arrived, but {fault}, so it was discarded. "
            "Run the command again, or name a mirror with --base-url."
        )
    part.replace(target)


def _transfer(client: httpx.Client, url: str, target: Path, progress: Progress) -> None:
    """Make one request: for the rest of the file if resuming is safe, or else for all of it."""
    part, version = _partial_files(target)
    held = _size(part)
    headers = {"If-Range": version.read_text()} if _size(version) else {}
    # Without a version to compare, only a zip's checksums would reveal that the file has changed.
    resuming = held > 0 and (bool(headers) or target.suffix == ".zip")
    headers = {**headers, "Range": f"bytes={held}-"} if resuming else {}
    with client.stream("GET", url, headers=headers) as response:
        span = response.headers.get("Content-Range", "")
        if response.status_code == 416 and span == f"bytes */{held}":
            return
        if response.status_code in (206, 416):
            if not (rest := re.fullmatch(rf"bytes {held}-\d+/(\d+)", span)):
                part.unlink(missing_ok=True)
                raise _Interrupted("the server sent another range than was asked for")
            total: int | None = int(rest[1])
        else:
            _require_file(response, url)
            held, total = 0, _length(response)
            part.write_bytes(b"")
            etag = response.headers.get("ETag", "")
            # If-Range accepts no weak tag.
            strong = "" if etag.startswith("W/") else etag
            version.write_text(strong or response.headers.get("Last-Modified", ""))
        _require_space(target.parent, (total or 0) - held)
        with part.open("ab") as file:
            progress(target.name, held, total)
            for chunk in response.iter_bytes():
                if not held and chunk.lstrip().startswith(b"<"):
                    file.close()  # Windows removes no open file.
                    part.unlink()
                    version.unlink(missing_ok=True)
                    raise LesionError(
                        f"{url} answered with a web page in place of the file. It may have moved, "
                        "or the network may want a login. Name a mirror with --base-url."
                    )
                held += file.write(chunk)
                progress(target.name, held, total)
    if total is not None and held != total:
        raise _Interrupted(f"{held:,} of {total:,} bytes arrived")


def _require_file(response: httpx.Response, url: str) -> None:
    status = f"{response.status_code} {response.reason_phrase}"
    if response.is_server_error or response.status_code == 429:
        raise _Interrupted(status)
    if response.status_code != 200:
        raise LesionError(f"{url} answered {status}. If the files have moved, use --base-url.")
