"""Tables to and from Parquet bytes."""

import pyarrow as pa
import pyarrow.parquet as pq

_FORMAT = {"muster_format_version": "1"}


def to_parquet(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table.replace_schema_metadata(_FORMAT), sink, compression="zstd")
    return bytes(sink.getvalue())


def from_parquet(data: bytes) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
