"""One label in two tables, which may hold it as different types or write it differently.

A number, a date or a truth value matches its usual spellings. Leading zeros make a code, so 007 is not 7.
"""

from collections.abc import Iterable, Iterator

import polars as pl

from jaxbayes.tables.input.cells import is_text

_COMPARED_LABELS = 2**17
_DATE = r"\d{4}-\d\d-\d\d"
_INSTANT = "%Y-%m-%d %H:%M:%S%.f"
_WHOLE = r"-?(?:0|[1-9]\d*)"


def spelt(labels: pl.Series, *, decimals: bool = True) -> pl.Series:
    """The plainest spelling: 1 for 1.0, a date for its midnight, and with `decimals` 1.5 for 1.50."""
    text = labels.cast(pl.String)
    if labels.dtype.is_integer():
        return text
    if labels.dtype.is_float():  # large ones are written with an exponent
        whole = labels.cast(pl.Int128, strict=False)
        return whole.cast(pl.String).zip_with((whole == labels).fill_null(False), text)
    if decimals:
        text = text.str.replace(rf"^({_WHOLE}\.\d+?)0+$", "$1")
    text = text.str.replace(rf"^({_WHOLE})\.0+$", "$1")
    text = text.replace({"TRUE": "true", "True": "true", "FALSE": "false", "False": "false"})
    if text.str.contains(f"^{_DATE}[T ]").any():
        text = text.str.replace(rf"^({_DATE})T", "$1 ").str.replace(rf"^({_DATE} \d\d:\d\d)$", "$1:00")
        zoned = text.str.replace(" UTC$", "Z").str.to_datetime(f"{_INSTANT}%#z", time_unit="ns", strict=False)
        text = zoned.dt.to_string(_INSTANT).fill_null(text)
        text = text.str.replace(rf"^({_DATE} [\d:]+)(?:\.0*|(\.\d*?[1-9])0*)$", "$1$2")
        text = text.str.replace(rf"^({_DATE}) 00:00:00$", "$1")
    return text


def matched(labels: pl.Series, known: pl.Series) -> pl.Series:
    """For each label, the one among the `known` that it stands for, or null.

    The same text comes first. Another spelling counts only where no third label shares it.
    """
    decimals = not (is_text(labels.dtype) and is_text(known.dtype))

    def forms(distinct: pl.Series) -> pl.DataFrame:
        text, plain = distinct.cast(pl.String), spelt(distinct, decimals=decimals)
        return pl.DataFrame({"label": distinct, "text": text, "plain": plain})

    given, wanted = forms(labels.unique()), forms(known.unique()).rename({"label": "match"})
    alike = given.filter(pl.col("plain").is_unique()).join(
        wanted.filter(pl.col("plain").is_unique()), "plain"
    )
    pairs = pl.concat([x["label", "match"] for x in (given.join(wanted, "text"), alike)]).unique("label")
    return (
        labels.to_frame("label")
        .join(pairs, "label", "left", maintain_order="left")["match"]
        .alias(labels.name)
    )


def as_saved(labels: pl.Series, known: Iterable[str]) -> pl.Series:
    """The labels as a saved fit spells them, or else as their own text."""
    return matched(labels, pl.Series(list(known), dtype=pl.String)).fill_null(labels.cast(pl.String))


def with_points_like(labels: pl.Series, other: pl.Series) -> pl.Series:
    """Text that a program wrote from floats has a point in every label. Add or drop it, to suit the other."""

    def is_floats_unlike(one: pl.Series, two: pl.Series) -> bool:
        return one.str.contains(rf"^{_WHOLE}\.\d+$").all() and not two.str.contains(r"\.0$").any()

    if is_floats_unlike(labels, other):
        return labels.str.strip_suffix(".0")
    return labels.str.replace(rf"^{_WHOLE}$", "${0}.0") if is_floats_unlike(other, labels) else labels


def unlike_dates(labels: pl.Series, other: pl.DataType) -> bool:
    """Whether the other table has dates, and these labels are text without any ISO date."""
    is_date = other == pl.Date or other == pl.Datetime
    return is_date and is_text(labels.dtype) and not labels.cast(pl.String).str.contains(f"^{_DATE}").any()


def on_lookalikes(labels: pl.Series) -> Iterator[str]:
    """A note on the first labels that differ only in case, spaces, a full stop or their Unicode form."""
    distinct = labels.head(_COMPARED_LABELS).unique(maintain_order=True)
    looks = distinct.str.normalize("NFKC").str.to_lowercase().str.strip_chars().str.strip_chars_end(".")
    if (twins := looks.is_duplicated()).any():
        first, second = distinct.filter(looks == looks.filter(twins)[0])[:2]
        yield f"The labels {first!r} and {second!r} look alike, but count as two."
