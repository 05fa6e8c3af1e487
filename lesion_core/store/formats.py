"""Tables and arrays to Parquet and Zarr bytes, and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def to_parquet(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd")
    return sink.getvalue().to_pybytes()


def from_parquet(data: bytes, columns: list[str] | None = None) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(data)).read(columns, use_threads=False)


def to_zarr(values: np.ndarray) -> dict[str, bytes]:
    """Encode a one-chunk Zarr array as files. It is uncompressed, as features hardly shrink."""
    import zarr
    from zarr.codecs import Crc32cCodec

    files: dict[str, Any] = {}
    zarr.create_array(
        files,
        data=values,
        chunks=values.shape,
        compressors=[Crc32cCodec()],
        chunk_key_encoding={"name": "default", "separator": "."},
        config={"write_empty_chunks": True},
    )
    return {name: buffer.to_bytes() for name, buffer in files.items()}


def from_zarr(files: Mapping[str, bytes]) -> np.ndarray:
    import zarr
    from zarr.core.buffer.cpu import Buffer

    buffers: Any = {name: Buffer.from_bytes(data) for name, data in files.items()}
    return np.asarray(zarr.open_array(zarr.storage.MemoryStore(buffers), mode="r")[...])
