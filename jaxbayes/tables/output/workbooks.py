"""A result as an Excel workbook. A column is numeric only where that loses nothing of what was written."""

import math
import re
from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path
from typing import Any

import polars as pl
lazy import openpyxl
lazy from openpyxl.cell.cell import WriteOnlyCell

MAX_ROWS = 2**20 - 1
MAX_CHARACTERS = 2**15 - 1
_INSTEAD = "write CSV or Parquet instead"
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_PLAIN_NUMBER = r"^-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?(e[+-][0-9]{1,3})?$"


def write(parts: Iterable[pl.DataFrame], path: Path) -> None:
    """Labels become text cells, so none is run as a formula or read as a number."""
    result = pl.DataFrame()
    for part in parts:
        if (result := pl.concat([result, part], how="diagonal")).height > MAX_ROWS:
            raise ValueError(f"a sheet holds {MAX_ROWS:,} rows, but the result has more; {_INSTEAD}")
    result, formats = _typed_columns(result)
    texts = (text for column in result.select(pl.col(pl.String)) for text in column.unique().drop_nulls())
    for text in (*result.columns, *texts):
        if len(text) > MAX_CHARACTERS or _NOT_XML.search(text):
            raise ValueError(
                f"a cell cannot hold {text[:40]!r}, for its length or its characters; {_INSTEAD}"
            )
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("result")
    sheet.freeze_panes = "A2"

    def cell(value: Any, number_format: str | None = None) -> Any:
        if value is None:
            return None
        is_number = isinstance(value, float) and math.isfinite(value)
        if is_number and not number_format:
            return value
        exact = WriteOnlyCell(sheet, str(value))  # openpyxl would round a number to 16 digits
        exact.data_type = "n" if is_number else "s"
        if number_format:
            exact.number_format = number_format
        return exact

    sheet.append(list(map(cell, result.columns)))
    for row in result.iter_rows():
        sheet.append(list(map(cell, row, formats, strict=True)))
    book.save(path)


def _typed_columns(result: pl.DataFrame) -> tuple[pl.DataFrame, list[str | None]]:
    """Each column as floats or as text, and a number format for those that must keep every digit."""
    # The input's own rows have no `raw`, and nothing that is known to be a label.
    first = result.get_column_index("raw") if "raw" in result.columns else 0
    last = result.get_column_index("status") if first else -1
    pairs = [(x, None) if first <= k <= last else _typed(x, k < first) for k, x in enumerate(result)]
    return pl.DataFrame([column for column, _ in pairs]), [number_format for _, number_format in pairs]


def _typed(column: pl.Series, is_label: bool) -> tuple[pl.Series, str | None]:
    """Codes stay text: 007, 250.10 beside 250.1 or 401.9, and more digits than a float holds."""
    if column.dtype == pl.Float64:
        return column, "General"
    text = column.cast(pl.String)
    distinct = text.filter(text != "NA").unique()  # as R writes a missing number
    if is_label or distinct.is_empty() or not distinct.str.contains(_PLAIN_NUMBER).all():
        return text, None
    values = distinct.cast(pl.Float64)
    is_rounded = any(Decimal(x) != Decimal(repr(float(x))) for x in distinct)
    if is_rounded or values.n_unique() < len(distinct):
        return text, None
    numbers, decimals = text.cast(pl.Float64, strict=False), distinct.str.extract(r"\.(\d+)$")
    if not decimals.str.contains(r"\d0$").any():
        return numbers, "General"
    widths = decimals.str.len_chars().unique()  # amounts all have the same, as in 2.50 and 3.25
    return (numbers, "0." + "0" * widths.item()) if len(widths) == 1 else (text, None)
