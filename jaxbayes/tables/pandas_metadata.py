"""What pandas records in a Parquet file or an Arrow table: its index, and which columns are categorical."""

import json
from pathlib import Path
from typing import Any

import polars as pl

from jaxbayes.tables.columns import Table


def scan_parquet(path: Path) -> tuple[Table, pl.LazyFrame]:
    """A file's table without its cells, and those."""
    cells = pl.scan_parquet(path, glob=False, hive_partitioning=False)
    table = Table(cells.collect_schema().names(), pl.DataFrame())
    with open(path, "rb") as file:
        return applied(table, cells, json.loads(pl.read_parquet_metadata(file).get("pandas", "null")))


def applied(table: Table, cells: pl.LazyFrame, metadata: dict[str, Any] | None) -> tuple[Table, pl.LazyFrame]:
    """The levels of the index come first, as row names: one struct under an empty heading."""
    if metadata is None:
        return table, cells
    described = {column.get("field_name", column["name"]): column for column in metadata["columns"]}
    declared = [field for field, column in described.items() if column["pandas_type"] == "categorical"]
    header, levels = list(table.header), {}
    cells = cells.select(pl.nth(place).alias(str(place)) for place in range(len(header)))
    for depth, level in enumerate(metadata["index_columns"]):
        if isinstance(level, dict):  # evenly spaced integers are stored as their range alone
            span = range(level["start"], level["stop"], level["step"])
            if level["name"] is not None and len(span) == cells.select(pl.len()).collect().item():
                place, name = str(len(header)), str(level["name"])
                values = pl.col(place).cast(pl.Int64) * span.step + span.start
                cells = cells.with_row_index(place).select(pl.exclude(place), values)
                levels[name] = pl.col(place)
                header.append("" if name in header else name)
        # Polars sees a period or an interval only as the numbers that encode it.
        elif level in header and not cells.collect_schema()[str(header.index(level))].is_extension():
            name, place = described[level]["name"], str(header.index(level))
            if name is not None or len(metadata["index_columns"]) > 1:
                levels[f"level_{depth}" if name is None else str(name)] = pl.col(place)
            elif not cells.collect_schema()[place].is_integer():  # which would only be the rows' old places
                levels["group"] = pl.col(place)
    if levels:
        header, cells = (
            ["", *header],
            cells.select(pl.struct(x.alias(name) for name, x in levels.items()).alias("index"), pl.all()),
        )
    return table._replace(header=header, categorical=[*table.categorical, *declared]), cells
