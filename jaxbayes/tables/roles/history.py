"""`--history`: earlier rows that count towards the groups of new rows."""

import polars as pl

from jaxbayes.tables.input import spelling
from jaxbayes.tables.input.cells import is_text
from jaxbayes.tables.input.columns import ROW, Columns, Table
from jaxbayes.tables.options.schema import Settings
from jaxbayes.tables.roles.agreement import refuse_disagreement
from jaxbayes.tables.roles.assign import assign_roles

_PAST = "past "


def past_rows(
    table: Table, as_fitted: Settings, new: Columns, whole: pl.LazyFrame | None = None, earlier_rows: int = 0
) -> Columns:
    """The history or a batch of it, read as the fit was. Its labels keep their own types."""
    try:
        past = assign_roles(table, as_fitted, saved=True, past=True, whole=whole, earlier_rows=earlier_rows)
    except ValueError as error:
        raise ValueError(f"in the history, {error}") from None
    if "group" not in past.names or "group" not in new.names:
        raise ValueError("--history needs a group column in both tables, to match their rows")
    past = past._replace(frame=past.frame.with_columns(-pl.col(ROW)))
    for key in new.keys if past.frame.height else ():
        for one, other in ((past, new), (new, past)):
            if spelling.unlike_dates(one.frame[key], other.frame[key].dtype):
                problem = f"the other table has dates here, so write {one.frame[key][0]!r} as YYYY-MM-DD"
                raise one.complain(key, 0, problem)
        if past.frame[key].dtype == pl.String and is_text(new.frame[key].dtype):
            respelt = spelling.with_points_like(past.frame[key], new.frame[key].cast(pl.String))
            past = past._replace(frame=past.frame.with_columns(respelt))
    return new._replace(
        frame=pl.concat([new.frame.clear().drop(new.keys), past.frame], how="diagonal_relaxed")
    )


def set_aside(past: pl.DataFrame, new: Columns) -> pl.DataFrame:
    """Move the history's labels to columns of their own, until `without_departed` matches them."""
    past = past.rename({key: _PAST + key for key in new.keys})
    return pl.concat([new.frame[new.keys].clear(), past], how="diagonal")


def without_departed(columns: Columns) -> tuple[Columns, int]:
    """The groups that have a new row, which comes first, and the number of the others."""
    frame, keys, count = columns.frame, columns.keys, 0
    if _PAST + "group" in frame.columns:
        aside = [_PAST + key for key in keys]
        new, past = frame.filter(pl.col(ROW) > 0).drop(aside), frame.filter(pl.col(ROW) < 0)
        past = past.with_columns(_as_new(past[_PAST + key], new[key]).alias(key) for key in keys)
        count = past.join(new, keys, "anti").n_unique(aside)
        frame = pl.concat([new, past.join(new, keys, "semi", maintain_order="left").select(new.columns)])
    refuse_disagreement(columns._replace(frame=frame))
    return columns._replace(frame=frame), count


def _as_new(past: pl.Series, new: pl.Series) -> pl.Series:
    """Where both are text, numerals stay as typed: 250 and 250.0 may be two codes."""
    found = spelling.matched(past, new)
    if not (is_text(past.dtype) and is_text(new.dtype)):
        return found
    text = past.cast(pl.String)
    is_other = text.str.contains(r"^-?[\d.]+$") & (text != found.cast(pl.String))
    return pl.select(pl.when(~is_other).then(found)).to_series()
