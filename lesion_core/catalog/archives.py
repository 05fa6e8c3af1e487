"""Read a zip's members in parallel, with one range request for each."""

import errno
import io
import itertools
import struct
import zipfile
from functools import lru_cache

from lesion_core.store.locations import file_system

_LOCAL_HEADER = struct.Struct("<26x2H")  # it ends with the lengths of the name and the extra field
_ENCRYPTED = 0x1


class Archive:
    """A zip without `ZipFile`'s shared file position, which refetches a block at every seek."""

    def __init__(self, url: str) -> None:
        self.fs, self.path = file_system(url)
        with self.fs.open(self.path, cache_type="none") as file, zipfile.ZipFile(file) as archive:
            entries = archive.infolist()
            starts = sorted([*(entry.header_offset for entry in entries), archive.start_dir])
        self.members = {entry.filename: entry for entry in entries if not entry.is_dir()}
        self._ends = dict(itertools.pairwise(starts))

    def read(self, name: str) -> bytes:
        if (member := self.members.get(name)) is None:
            raise FileNotFoundError(errno.ENOENT, "It is no longer in the zip")
        if member.flag_bits & _ENCRYPTED:
            raise zipfile.BadZipFile("it has a password, so unpack the zip first")
        start = member.header_offset
        record = io.BytesIO(self.fs.cat_file(self.path, start=start, end=self._ends[start]))
        header = record.read(_LOCAL_HEADER.size).ljust(_LOCAL_HEADER.size)
        record.seek(sum(_LOCAL_HEADER.unpack(header)), io.SEEK_CUR)
        # ZipExtFile decompresses and checks the CRC. The limit stops a member that lies about size.
        return zipfile.ZipExtFile(record, "r", member).read(member.file_size + 1)


@lru_cache(maxsize=4)
def open_zip(url: str, _stamp: str) -> Archive:
    """Open a zip, cached by `_stamp` so that each version's directory is read once."""
    return Archive(url)
