"""Match the image ids in a table to files."""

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
        for index, file in enumerate(files):
            for ending in _endings(match_key(file.url)):
                self.by_ending[ending].append(index)
            self.by_name[match_key(file.name)].append(index)

    def match(self, written: Sequence[str], keys: Sequence[str]) -> list[list[int]]:
        """For each row of a table, the indices of the files that it names."""
        found = [self.by_ending.get(key.lstrip("/"), []) for key in keys]
        paths = [(key, indices) for key, indices in zip(keys, found, strict=True) if "/" in key]
        if not any(indices for _, indices in paths):
            # The paths come from another machine, but may end in a path below the source.
            claims = defaultdict(set)
            for key, _ in paths:
                claims[next((end for end in _endings(key) if end in self.by_name), "")].add(key)
            unique = {
                rivals.pop(): end for end, rivals in claims.items() if end and len(rivals) == 1
            }
            found = [
                self.by_name[unique[key]] if key in unique else indices
                for key, indices in zip(keys, found, strict=True)
            ]
        return list(map(self._narrowed, found, written))

    def is_one_picture(self, indices: list[int]) -> bool:
        """Whether the files are all the same bytes, or an image and its downsampled copy."""
        contents = defaultdict(set)
        for file in (self.files[index] for index in indices):
            contents["_downsampled" in file.name.lower()].add(file.content)
        return all(len(found) == 1 for found in contents.values())

    def _narrowed(self, indices: list[int], written: str) -> list[int]:
        """Choose among different pictures by the extension or `_downsampled` in the table's id."""
        if len(indices) < 2 or self.is_one_picture(indices):
            return indices
        last = written.replace("\\", "/").rsplit("/", 1)[-1].strip().casefold()
        names = {i: posixpath.basename(self.files[i].name).casefold() for i in indices}
        return [i for i in indices if last in (names[i], names[i].rsplit(".", 1)[0])] or indices


def _endings(path: str) -> list[str]:
    parts = path.strip("/").split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]  # longest first
