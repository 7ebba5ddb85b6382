"""Parquet files, and what pandas records in them or in Arrow: its index, and its categorical columns."""

import json
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import polars as pl

from jaxbayes.tables.input.columns import Table
from jaxbayes.tables.options.job import PARQUET

_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def scan_parquet(path: Path) -> tuple[Table, pl.LazyFrame]:
    """The table of a file or of a folder, without its cells, and those."""
    if path.is_dir():
        return _scan_folder(path)
    cells = pl.scan_parquet(path, glob=False, hive_partitioning=False)
    return applied(Table(cells.collect_schema().names(), pl.DataFrame()), cells, _metadata(path))


def _scan_folder(folder: Path) -> tuple[Table, pl.LazyFrame]:
    """Subfolders named as `year=2024` give a column of text. Names that start with _ or . hold no data."""
    if (folder / "_delta_log").exists():
        raise ValueError(
            f"{folder} is a Delta table, whose files may hold deleted rows; export it as Parquet"
        )
    found = (path for path in folder.rglob("*") if path.is_file())
    shown = sorted(x for x in found if not any(part[0] in "._" for part in x.relative_to(folder).parts))
    paths = [path for path in shown if path.suffix.lower() in PARQUET]
    if not paths:
        raise ValueError(f"the folder {folder} holds no Parquet files")
    parts = [
        pl.scan_parquet(path, glob=False, hive_partitioning=False).with_columns(_partition(path, folder))
        for path in paths
    ]
    cells = pl.concat(parts, how="diagonal_relaxed")
    header = cells.collect_schema().names()
    unread = [
        f"Only files named *.parquet or *.pq were read, and not {x.name!r}."
        for x in shown
        if x.suffix.lower() not in PARQUET
    ]
    gaps = [
        f"The file {str(path.relative_to(folder))!r} has no column {min(absent)!r}, so its rows have none."
        for path, part in zip(paths, parts, strict=True)
        if (absent := {*header} - {*part.collect_schema()})
    ]
    table, metadata = Table(header, pl.DataFrame(), notes=unread[:1] + gaps[:1]), _metadata(paths[0])
    if metadata is not None:  # a range describes only its own file
        metadata["index_columns"] = [level for level in metadata["index_columns"] if isinstance(level, str)]
    return applied(table, cells, metadata)


def _partition(path: Path, folder: Path) -> list[pl.Expr]:
    pairs = (
        map(unquote, part.split("=", 1)) for part in path.parent.relative_to(folder).parts if "=" in part
    )
    return [pl.lit(None if text == _NO_PARTITION else text, pl.String).alias(name) for name, text in pairs]


def _metadata(path: Path) -> dict[str, Any] | None:
    with open(path, "rb") as file:
        return json.loads(pl.read_parquet_metadata(file).get("pandas", "null"))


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
