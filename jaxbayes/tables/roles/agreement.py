"""Whether the rows that share a label in the normal model can be estimates of one true value."""

import math

import polars as pl

from jaxbayes.tables.input.columns import ROW, Columns

_FALSE_ALARMS = 1e-6
"""A bound on the chance that sound rows are refused, for all groups together."""
_LEAST_EXCESS = 2
"""How many times the expected scatter is too much. Many rows would expose errors that are a little off."""
_Q, _DF = "scatter", "scatter df"


def refuse_disagreement(columns: Columns) -> None:
    """Cochran's Q test, of each group and of all together."""
    if (found := scatter(columns)) is None:
        return
    q, df = pl.col(_Q), pl.col(_DF)
    # Chernoff's bound on the log of the chi-squared tail.
    log_tail = pl.when(q > _LEAST_EXCESS * df).then((df - q + df * (q / df).log()) / 2).otherwise(0)
    found = found.filter(df > 0)
    alone = found.filter(log_tail < math.log(_FALSE_ALARMS / max(found.height, 1)))
    together = found.select(q.sum(), df.sum()).filter(log_tail < math.log(_FALSE_ALARMS))
    if alone.is_empty() and together.is_empty():
        return
    worst = (found if alone.is_empty() else alone).sort(log_tail, ROW).row(0, named=True)
    shown = together.row(0, named=True) if alone.is_empty() else worst
    raise columns.complain(
        "group",
        (columns.frame[ROW] == worst[ROW]).arg_true()[0],
        f"the rows of {worst['group']!r}{', and of other labels,' * alone.is_empty()} disagree far beyond "
        f"their errors (Q = {shown[_Q]:.4g} on {shown[_DF]:.0f} df), so they cannot be pooled as one true "
        "value; to shrink each row, use --column group=none or name a column that tells them apart; "
        "for a prior for each label, add --by; for each label's mean, use --model credibility",
    )


def scatter(columns: Columns) -> pl.DataFrame | None:
    """Each group's Q and df, with those that its rows bring from earlier pooling. None if it pools none."""
    frame, keys = columns.frame, columns.keys
    if (
        "group" not in columns.names
        or not {"estimate", "se"} <= {*frame.columns}
        or "outcome" in frame.columns
    ):
        return None
    if _Q not in frame.columns and frame["group"].hash().n_unique() == frame.height:
        return None
    estimate, se = pl.col("estimate"), pl.col("se")
    rows = frame.filter(estimate.is_finite(), se.is_finite(), se >= 0)
    # From the best estimate of its group, a distance keeps its digits. An exact one is the group's mean.
    rows = rows.with_columns(estimate - estimate.min_by(se).over(keys), precision=se**-2)
    z = pl.when(se > 0).then(estimate / se)
    rows = rows.with_columns(squares=z**2, pulls=z / se, count=1.0)
    earlier = {*frame.columns} & {_Q, _DF}
    sums = rows.group_by(keys).agg(pl.first(ROW), pl.sum("squares", "pulls", "precision", "count", *earlier))
    q, df = pl.col("squares") - pl.col("pulls") ** 2 / pl.col("precision"), pl.col("count") - 1
    return sums.select(
        *keys, ROW, **{x: own + pl.col(x) if earlier else own for x, own in ((_Q, q), (_DF, df))}
    )


def with_scatter(pooled: pl.DataFrame, columns: Columns) -> pl.DataFrame:
    """The pooled rows of a batch, with what the test needs once they meet the rest of their groups."""
    found = scatter(columns)
    return (
        pooled if found is None else pooled.join(found.drop(ROW), columns.keys, "left", maintain_order="left")
    )
