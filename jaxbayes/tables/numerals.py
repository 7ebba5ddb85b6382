"""Which columns of a workbook can be numbers without losing what was written."""

from decimal import Decimal

import polars as pl

_PLAIN_NUMBER = r"^-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?(e[+-][0-9]{1,3})?$"


def typed(result: pl.DataFrame) -> tuple[pl.DataFrame, list[str | None]]:
    """Each column as floats or as text, and a number format for those that must keep every digit."""
    first, last = map(result.get_column_index, ("raw", "status"))
    pairs = [(x, None) if first <= k <= last else _typed(x, k < first) for k, x in enumerate(result)]
    return pl.DataFrame([column for column, _ in pairs]), [number_format for _, number_format in pairs]


def _typed(column: pl.Series, is_label: bool) -> tuple[pl.Series, str | None]:
    """Codes stay text: 007, 250.10 beside 250.1 or 401.9, and more digits than a float holds."""
    if column.dtype == pl.Float64:
        return column, "General"
    text = column.dt.to_string() if column.dtype == pl.Duration else column.cast(pl.String)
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
