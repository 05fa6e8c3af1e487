"""Paths and URLs, and the file system that each lies on."""

import os
from collections.abc import Iterable
from typing import Any
from urllib.parse import urlsplit

import fsspec
from fsspec.implementations.local import LocalFileSystem

from lesion_core.errors import LesionError

Location = str | os.PathLike[str]


def absolute(location: Location) -> str:
    """Make a location absolute, so that all workers agree on it. Refuse one with credentials."""
    text = os.fspath(location).removeprefix("file://")
    if not text.strip():  # it would stand for the current folder
        raise LesionError("A path or id is empty, so nothing was done. Is a shell variable unset?")
    if "://" not in text:
        return os.path.abspath(os.path.expanduser(text))
    url = urlsplit(text)
    if "@" in url.netloc or "=" in url.query:
        raise LesionError(
            f"A {url.scheme}:// location holds credentials, which would reach logs and the "
            "workspace. Give them in the environment (AWS_ACCESS_KEY_ID and so on) instead."
        )
    return text.rstrip("/")


def several(locations: Location | Iterable[Location]) -> list[Location]:
    return [locations] if isinstance(locations, str | os.PathLike) else list(locations)


def path_below(url: str, folder: str) -> str | None:
    """The path from `folder` to `url`, through any links; None if it lies elsewhere."""
    if "://" not in url and "://" not in folder:
        url, folder = os.path.realpath(url), os.path.realpath(folder)
    top = f"{folder.rstrip('/')}/"
    return url[len(top) :] if f"{url}/".startswith(top) else None


def is_within(url: str, folder: str) -> bool:
    return path_below(url, folder) is not None


def file_system(url: str) -> tuple[Any, str]:
    """The fsspec file system of a location, and its path there."""
    if "://" not in url:
        return LocalFileSystem(), url
    scheme, _, rest = url.partition("://")
    bucket, slash, key = rest.partition("/")
    try:
        # Leave out the key, where fsspec would read `::` as a chain of file systems. A cached
        # listing would hide what other processes commit.
        fs, top = fsspec.core.url_to_fs(f"{scheme}://{bucket}", use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise LesionError(
            f"Cannot open {url}: {error}. Check the scheme, and install its fsspec package."
        ) from error
    return fs, (top + slash + key).rstrip("/")


def exists(url: str) -> bool:
    fs, path = file_system(url)
    return fs.exists(path)


def read_file(url: str) -> bytes:
    fs, path = file_system(url)
    return fs.cat_file(path)
