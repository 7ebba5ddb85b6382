"""Numbers in the forms in which they are published, and how a model's own numbers follow from them."""

import math
import re
from collections.abc import Collection

lazy import numpy as np
lazy import polars as pl

from jaxbayes.tables.models.record import Model, StandIn
from jaxbayes.tables.options.schema import Settings
lazy from jaxbayes.tables.input.columns import PROBLEM, ROW, Columns
lazy from jaxbayes.tables.input.header import folded
lazy from jaxbayes.tables.models.predictive import critical_value, df_of

_RATIO = r"(?<!log_)(?<!ln_)(?<![a-z])(a?or|hr|i?rr|(odds|risk|hazard|rate)_?ratio|fold_?change)(?![a-z])"


def converted(model: Model, columns: Columns, settings: Settings) -> Columns:
    """The columns, with the model's own numbers. With `by`, a mistake stops only its own slice."""
    try:
        return _converted(model, columns, settings)
    except ValueError:
        if settings.by is None:
            raise
    parts = []
    for rows in columns.frame.partition_by("by"):
        try:
            parts.append(_converted(model, columns._replace(frame=rows), settings).frame)
        except ValueError as error:
            blanks = dict.fromkeys(model.numbers, math.nan)
            parts.append(rows.with_columns(pl.lit(str(error)).alias(PROBLEM), **blanks))
    return columns._replace(frame=pl.concat(parts, how="diagonal").sort(ROW))


def _converted(model: Model, columns: Columns, settings: Settings) -> Columns:
    if settings.log and "estimate" in columns.frame.columns:
        columns = columns._replace(frame=columns.frame.with_columns(_logged(columns, "estimate")))
    given = {*columns.frame.columns}
    for way in model.stand_ins:
        if given >= {*way.roles}:
            frame = columns.frame.with_columns(**way.convert(columns, settings))
            columns = columns._replace(frame=frame, notes=[*columns.notes, *way.caveats(frame)])
    return columns


def require_known_scale(columns: Columns, settings: Settings) -> None:
    """Ratios that were shrunk as differences would give wrong errors and a wrong null."""
    frame = columns.frame
    if settings.log is not None or not {"lower", "p"} & {*frame.columns} or (frame["estimate"] < 0).any():
        return
    name = columns.names.get("estimate", "estimate")
    looks_like_ratios = re.search(_RATIO, folded(name)) and not re.search(r"^(log|ln)", folded(name))
    if "lower" in frame.columns:
        # A ratio with few events has an end that was rounded to 0, or is infinite.
        ends = frame["lower", "estimate", "upper"].filter(pl.all_horizontal(pl.all().log().is_finite()))
        if not ends.height or (frame["lower"] < 0).any():
            return
        plain, logged = (_skew(*x.T) for x in (ends.to_numpy(), np.log(ends.to_numpy())))
        looks_like_ratios = looks_like_ratios or plain > max(2 * logged, 0.02)
    if looks_like_ratios:
        raise ValueError(
            f"column {name!r} looks like ratios; to shrink their logs, use --log; "
            "to take them as they are, use --no-log"
        )


def _skew(lower: np.ndarray, middle: np.ndarray, upper: np.ndarray) -> float:
    return float(np.median(abs(lower + upper - 2 * middle) / (upper - lower)))


def _logged(columns: Columns, role: str) -> pl.Series:
    columns.refuse(role, columns.frame[role] <= 0, "a ratio must be positive, but is {value}")
    return columns.frame[role].log()


def _non_negative(columns: Columns, role: str) -> pl.Series:
    columns.refuse(role, columns.frame[role] < 0, f"{role} must be non-negative, but is {{value}}")
    return columns.frame[role]


def _from_total(columns: Columns, _: Settings) -> dict[str, pl.Series]:
    total, weight = columns.frame["total"], columns.frame["weight"]
    columns.refuse("total", total.is_infinite(), "the total must be finite, but is {value}")
    lost = (weight == 0) & (total.fill_nan(0) != 0)
    columns.refuse("total", lost, "the total is {value}, but its weight is 0")
    return {"value": total / weight.replace(0, math.inf)}


def _from_t(columns: Columns, _: Settings) -> dict[str, pl.Series]:
    t = columns.frame["t"]
    columns.refuse("t", t * columns.frame["estimate"] < 0, "{value} and the estimate differ in sign")
    return {"se": _distance(columns) / t.abs()}


def _from_p(columns: Columns, _: Settings) -> dict[str, pl.Series]:
    """A two-sided test of 0, or of a ratio of 1. A p of 1 has been rounded, and does not determine the se."""
    p = columns.frame["p"]
    columns.refuse("p", (p < 0) | (p.fill_nan(0) > 1), "a p-value must lie between 0 and 1, but is {value}")
    columns.refuse(
        "p", p == 0, "a p-value of 0 does not determine the se; give more digits, or use lower with upper"
    )
    z = critical_value(p.replace(1, math.nan).to_numpy(), df_of(columns.frame))
    return {"se": _distance(columns) / pl.Series(z)}


def _distance(columns: Columns) -> pl.Series:
    """An estimate that was rounded to 0 no longer determines its se."""
    return columns.frame["estimate"].replace(0, math.nan).abs()


def _on_lost_rows(rows: pl.DataFrame) -> list[str]:
    note = (
        "A p-value of 1, or an estimate of exactly no effect, does not determine the se, so such rows count "
        "as missing. Without them the effects seem larger; give more digits, or lower with upper."
    )
    return [note] if ((rows["p"] == 1) | (rows["estimate"] == 0)).any() else []


def _from_interval(columns: Columns, settings: Settings) -> dict[str, pl.Series]:
    lower, upper = (_logged(columns, x) if settings.log else columns.frame[x] for x in ("lower", "upper"))
    estimate = columns.frame["estimate"]
    for role, gap in (("lower", lower - estimate), ("upper", estimate - upper)):
        problem = "{value} is on the wrong side of the estimate"
        remedy = "; the estimate and its interval must be on one scale"
        columns.refuse(role, gap.fill_nan(0) > 0, problem + remedy)
    problem = "the interval has no width, perhaps from rounding; give more digits, or an se"
    columns.refuse("upper", upper - lower == 0, problem)
    z = critical_value(1 - (settings.interval_level or 0.95), df_of(columns.frame))
    return {"se": pl.Series((upper - lower).to_numpy() / (2 * z))}


def _offers_interval(settings: Settings, header: Collection[str]) -> bool:
    """Beside a ratio, an se may be that of its log or its own. An interval leaves no doubt."""
    is_wanted = "se" not in header or bool(settings.log or settings.interval_level)
    return is_wanted and not settings.effect and {"lower", "upper"} <= {*header}


def _offers_p(settings: Settings, header: Collection[str]) -> bool:
    return not settings.effect and "se" not in header and "p" in header


TOTAL = StandIn(("total",), ("value",), _from_total)
SE = StandIn(("se",), ("variance",), lambda columns, _: {"variance": _non_negative(columns, "se") ** 2})
VARIANCE = StandIn(
    ("variance",), ("se",), lambda columns, _: {"se": _non_negative(columns, "variance").sqrt()}
)
T = StandIn(("t",), ("se",), _from_t)
INTERVAL = StandIn(("lower", "upper"), ("se",), _from_interval, _offers_interval)
P = StandIn(("p",), ("se",), _from_p, _offers_p, _on_lost_rows)
