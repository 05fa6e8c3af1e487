"""Training images that may not fit in memory."""

import os
import tempfile
import weakref
from collections.abc import Iterable

import numpy as np

from lesion_core.machine.folders import scratch_folder


class DiskArray:
    """Arrays of one shape in a scratch file, read by position. The file is not mapped: mapped
    pages count as the process's own memory, and Dask or SLURM would kill it for them."""

    def __init__(self, arrays: Iterable[np.ndarray], shape: tuple[int, ...], dtype: type) -> None:
        self._row, self._length = np.dtype((dtype, shape)), 0
        self._file = tempfile.TemporaryFile(dir=scratch_folder())  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for array in arrays:
            self._file.write(array.tobytes())
            self._length += 1
        self._file.flush()

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int | np.ndarray) -> np.ndarray:
        if isinstance(index, np.ndarray):
            return np.stack([self[position] for position in index.tolist()])
        size = self._row.itemsize
        data = os.pread(self._file.fileno(), size, range(self._length)[index] * size)
        return np.frombuffer(data, self._row)[0]
