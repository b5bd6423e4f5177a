"""The Parquet files that hold a job's predictions."""

import pyarrow as pa
import pyarrow.parquet as pq

from muster.wire.kinds.predict import SHARD_NAME, SHARDS_FOLDER
from muster_workers.base.messages import Artifacts
from muster_workers.data.parquet import FORMAT
from muster_workers.interfaces.context import RankContext

_FEWEST_DIGITS = 5


def shard_name(number: int, count: int) -> str:
    """Return the name of one of so many shards. All have the same length, so that they sort in order."""
    return f"{SHARDS_FOLDER}/{number:0{max(len(str(count - 1)), _FEWEST_DIGITS)}}.parquet"


def shards_among(artifacts: Artifacts) -> Artifacts:
    return {name: artifacts[name] for name in sorted(artifacts) if SHARD_NAME.fullmatch(name)}


def save_shard(context: RankContext, name: str, table: pa.Table) -> None:
    # One chunk, so that the bytes do not show the batches. Vectors never repeat, so they get no dictionary.
    table = table.combine_chunks().replace_schema_metadata(FORMAT)
    flat = [field.name for field in table.schema if not pa.types.is_nested(field.type)]
    pq.write_table(table, sink := pa.BufferOutputStream(), compression="zstd", use_dictionary=flat)
    context.save_artifact(name, sink.getvalue().to_pybytes())
