"""Which files the ids in a table mean."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence

from lesion_core.catalog.listing import File
from lesion_core.catalog.vocabulary import match_key


class Matcher:
    def __init__(self, files: Sequence[File]) -> None:
        self.files = files
        self.by_ending: dict[str, list[int]] = defaultdict(list)
        self.by_name: dict[str, list[int]] = defaultdict(list)
        for at, file in enumerate(files):
            for ending in _endings(match_key(file.url)):
                self.by_ending[ending].append(at)
            self.by_name[match_key(file.name)].append(at)

    def match(self, written: Sequence[str], keys: Sequence[str]) -> list[list[int]]:
        """The files of each row of one table."""
        found = [self.by_ending.get(key.lstrip("/"), []) for key in keys]
        if not any(ats and "/" in key for ats, key in zip(found, keys, strict=True)):
            # Its paths are another machine's. One may still end in a path below the source.
            claims = defaultdict(set)
            for key in (
                key for ats, key in zip(found, keys, strict=True) if "/" in key and not ats
            ):
                claims[next((end for end in _endings(key) if end in self.by_name), "")].add(key)
            alone = {own.pop(): end for end, own in claims.items() if end and len(own) == 1}
            found = [
                self.by_name[alone[k]] if k in alone else ats
                for ats, k in zip(found, keys, strict=True)
            ]
        return list(map(self._narrowed, found, written))

    def is_one_picture(self, ats: list[int]) -> bool:
        """The same bytes, or an image and its downsampled copy."""
        contents = defaultdict(set)
        for file in (self.files[at] for at in ats):
            contents["_downsampled" in file.name.lower()].add(file.content)
        return all(len(found) == 1 for found in contents.values())

    def _narrowed(self, ats: list[int], written: str) -> list[int]:
        """A written extension or `_downsampled` may tell different pictures apart."""
        if len(ats) < 2 or self.is_one_picture(ats):
            return ats
        last = written.replace("\\", "/").rsplit("/", 1)[-1].strip().casefold()
        names = {at: posixpath.basename(self.files[at].name).casefold() for at in ats}
        return [at for at in ats if last in (names[at], names[at].rsplit(".", 1)[0])] or ats


def _endings(path: str) -> list[str]:
    """Longest first."""
    parts = path.strip("/").split("/")
    return ["/".join(parts[at:]) for at in range(len(parts))]
