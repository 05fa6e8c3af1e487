"""Folders on this machine for caches, databases and scratch files."""

import os
import stat
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs

from lesion_core.errors import LesionError
from lesion_core.machine.limits import file_system_type

_SUBDIRS = {"checked", "converted", "libraries", "locks", "names", "prefect", "servers", "weights"}
_IN_MEMORY = {"ramfs", "tmpfs"}
_ON_NETWORK = {"beegfs", "ceph", "cifs", "gpfs", "lustre", "nfs", "nfs4", "panfs", "smb3"}


def cache_folder(*parts: str) -> Path:
    """Create and return a folder for things that can be rebuilt, such as converted networks."""
    # Other users cannot enter it, since it also holds trained weights and the logs of runs.
    chosen = os.environ.get("LESION_CACHE")
    root = Path(chosen or platformdirs.user_cache_dir("lesionflow")).absolute()
    if not chosen and not _can_write(root):
        root = _spare_folder(tempfile.gettempdir())
    folder = root.joinpath(*parts)
    if not _can_write(folder):
        raise LesionError(
            f"Cannot write to the cache folder {folder}. Set LESION_CACHE to a folder of your own."
        )
    root.mkdir(0o700, parents=True, exist_ok=True)
    _close_cache(root, ours=not chosen)
    folder.mkdir(parents=True, exist_ok=True)
    if parts:
        make_private(root / parts[0])
    return folder


def database_folder(*parts: str) -> Path:
    """Like `cache_folder`, but on a local disk: SQLite's log fails on network file systems."""
    folder = cache_folder(*parts)
    if file_system_type(folder) in _ON_NETWORK and not any(folder.glob("*.db")):
        folder = _spare_folder("/var/tmp").joinpath(*parts)
        folder.mkdir(parents=True, exist_ok=True)
    return folder


def scratch_folder() -> Path:
    """A folder for large temporary files, avoiding a /tmp that counts against the memory limit."""
    for folder in map(Path, (tempfile.gettempdir(), "/var/tmp")):
        if os.access(folder, os.W_OK) and file_system_type(folder) not in _IN_MEMORY:
            return folder
    return cache_folder()


def make_private(path: Path) -> None:
    """Remove the permissions of the group and of other users, if the file system has any."""
    with suppress(OSError):
        if (mode := stat.S_IMODE(path.stat().st_mode)) & 0o077:
            path.chmod(mode & ~0o077)


def move_unwritable_folders() -> None:
    """Before importing Prefect, matplotlib or the hub, move unwritable folders into the cache."""
    if os.path.expanduser("~") == "~":  # a user with neither HOME nor an entry in /etc/passwd
        os.environ["HOME"] = str(_spare_folder(tempfile.gettempdir()))

    def usual(variable: str, default: Path | str) -> Path:
        return Path(os.path.expanduser(os.environ.get(variable) or default))

    caches = usual("XDG_CACHE_HOME", "~/.cache")
    hub = usual("HF_HOME", caches / "huggingface")
    # Each variable, the folder that it stands for, and files that are still worth reading there.
    for variable, default, kept in (
        ("PREFECT_HOME", "~/.prefect", "profiles.toml"),
        ("MPLCONFIGDIR", usual("XDG_CONFIG_HOME", "~/.config") / "matplotlib", None),
        ("MPLCONFIGDIR", caches / "matplotlib", None),
        ("HF_HUB_CACHE", hub / "hub", "models--*"),
        ("HF_XET_CACHE", hub / "xet", None),
    ):
        folder = usual(variable, default)
        # Prefect makes its folder, but not the folders above it.
        usable = _can_write(folder) and (variable != "PREFECT_HOME" or folder.parent.is_dir())
        if not usable and not (kept and os.access(folder, os.R_OK) and any(folder.glob(kept))):
            os.environ[variable] = str(cache_folder("libraries", variable.lower()))


def _can_write(folder: Path) -> bool:
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)


def _spare_folder(parent: str) -> Path:
    """Create this user's private folder in a shared `parent`. Refuse one that another user owns."""
    folder = Path(parent, f"lesionflow-user-{os.getuid()}")
    with suppress(OSError):
        folder.mkdir(0o700, exist_ok=True)
        if not folder.is_symlink() and folder.stat().st_uid == os.getuid():
            make_private(folder)
            return folder
    raise LesionError(
        f"Cannot use {folder} as a cache. Set LESION_CACHE to a folder of your own on a local disk."
    )


@cache
def _close_cache(root: Path, ours: bool) -> None:
    """Make private the cache folders that an earlier version left open."""
    names = set(os.listdir(root))
    for name in names & _SUBDIRS:
        make_private(root / name)
    # LESION_CACHE may name a folder with other uses, such as /tmp, which must stay open.
    if ours or (names <= _SUBDIRS and not root.stat().st_mode & stat.S_ISVTX):
        make_private(root)
