"""Atomic, durable writes of local files that other users cannot read."""

import errno
import os
import shutil
import stat
import uuid
from contextlib import suppress

# The umask and the folder's ACL still decide what the group may do.
FILE_MODE, FOLDER_MODE = 0o660, 0o770


def temporary_name(path: str) -> str:
    """A hidden temporary name in the same folder as `path`."""
    return f"{path.rpartition('/')[0]}/.{uuid.uuid4().hex}.tmp"


def write(path: str, data: bytes, *, durable: bool = True) -> None:
    """Write a file atomically. With `durable`, it is on the disk when this returns."""
    make_folders(os.path.dirname(path))
    hidden = temporary_name(path)
    try:
        with open(os.open(hidden, os.O_WRONLY | os.O_CREAT | os.O_EXCL, FILE_MODE), "wb") as file:
            file.write(data)
        replace(hidden, path, durable=durable)
    except BaseException:
        with suppress(OSError):
            os.unlink(hidden)
        raise


def replace(source: str, target: str, *, durable: bool = True) -> None:
    """Rename a file over `target`, which keeps the permissions that its owner gave it."""
    with suppress(OSError):
        os.chmod(source, stat.S_IMODE(os.stat(target).st_mode))
    if durable:
        flush(source)
    os.replace(source, target)
    if durable:
        flush(os.path.dirname(target))


def replace_folder(source: str, target: str) -> None:
    for folder, _, names in os.walk(source):
        for name in (*names, ""):
            flush(os.path.join(folder, name))
    old = temporary_name(target)
    with suppress(FileNotFoundError):
        os.chmod(source, stat.S_IMODE(os.stat(target).st_mode))
        os.rename(target, old)
    os.rename(source, target)
    flush(os.path.dirname(target))
    shutil.rmtree(old, ignore_errors=True)


def make_folders(path: str) -> None:
    if not os.path.isdir(path):
        make_folders(os.path.dirname(path))
        try:
            os.mkdir(path, FOLDER_MODE)
        except FileExistsError:  # another writer was first, or it is a file and writing will say so
            return
        flush(os.path.dirname(path))


def flush(path: str) -> None:
    """fsync a file or a folder."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:  # a folder may be writable but not readable
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # as on some network file systems
            raise
    finally:
        os.close(descriptor)


def close_to_others(path: str) -> None:
    """Remove other users' permissions, if we own the path and its file system has any."""
    with suppress(OSError):
        os.chmod(path, stat.S_IMODE(os.stat(path).st_mode) & ~stat.S_IRWXO)
