"""Parquet, with the class names that `datasets` stores in it."""

import json
from itertools import chain
from pathlib import Path

from hf_distill.data.table import ReadOptions, Table
from hf_distill.errors import DistillError, first_line


def read_parquet(path: Path, _options: ReadOptions) -> Table:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise DistillError("Reading Parquet needs pyarrow: `pip install pyarrow`.") from error
    try:
        file = pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
    except (ValueError, OSError) as error:
        raise DistillError(f"{path.name} is not a whole Parquet file ({first_line(error)}). Save it again.") from error
    metadata = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features", {})
    kinds = {column: kind.get("feature", kind) for column, kind in features.items() if isinstance(kind, dict)}
    names = {column: kind["names"] for column, kind in kinds.items() if "names" in kind}
    rows = chain.from_iterable(batch.to_pylist() for batch in file.iter_batches(1024))
    return Table(path.name, file.schema_arrow.names, rows, names)
