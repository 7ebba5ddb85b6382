"""A treatment arm and a control arm in each row, as one estimate with its large-sample standard error."""

import math
from collections.abc import Collection

lazy import numpy as np
lazy import polars as pl

from jaxbayes.tables.models.record import StandIn
from jaxbayes.tables.options.schema import Settings
lazy from jaxbayes.tables.input.columns import Columns
lazy from jaxbayes.tables.models.pooling import require_whole

_ARMS = ("treatment", "control")
_EVENT_ROLES = tuple(f"{arm}_{part}" for arm in _ARMS for part in ("events", "total"))
_MEAN_ROLES = tuple(f"{arm}_{part}" for arm in _ARMS for part in ("mean", "sd", "size"))


def _from_events(columns: Columns, settings: Settings) -> dict[str, pl.Series]:
    """A table with an empty cell gets a half added to all four."""
    _require_effect(settings, "events", ("log-risk-ratio", "log-odds-ratio"))
    require_whole(columns, *_EVENT_ROLES)
    _require_finite(columns, _EVENT_ROLES, _EVENT_ROLES)
    for arm in _ARMS:
        excess = (pl.col(f"{arm}_events") - pl.col(f"{arm}_total")).fill_nan(0)
        columns.refuse(f"{arm}_events", excess > 0, "{value} events are more than the arm's total")
    events, totals = _by_arm(columns, "events"), _by_arm(columns, "total")
    half = 0.5 * ((events == 0) | (events == totals)).any(axis=0)
    totals = np.where(totals > 0, totals + 2 * half, np.nan)
    shares = (events + half) / totals
    if settings.effect == "log-odds-ratio":
        return _compared(np.log(shares / (1 - shares)), 1 / (totals * shares * (1 - shares)), "difference")
    return _compared(shares, shares * (1 - shares) / totals, settings.effect)


def _on_empty_cells(rows: pl.DataFrame) -> list[str]:
    note = "Where an arm has no events, or only events, a half was added to each of the row's four counts."
    empty = (pl.col(f"{arm}_events") % pl.col(f"{arm}_total") == 0 for arm in _ARMS)
    return [note] if rows.filter(pl.any_horizontal(empty), pl.col("se").is_not_nan()).height else []


def _from_means(columns: Columns, settings: Settings) -> dict[str, pl.Series]:
    _require_effect(settings, "means", ("log-mean-ratio", "standardised-difference"))
    _require_finite(columns, _MEAN_ROLES, [role for role in _MEAN_ROLES if not role.endswith("mean")])
    means, sds, sizes = (_by_arm(columns, part) for part in ("mean", "sd", "size"))
    sizes = np.where(sizes > 0, sizes, np.nan)
    columns.refuse(
        "control_sd", pl.Series((sds == 0).all(axis=0) & (sizes > 0).all(axis=0)), "both sds are 0"
    )
    if settings.effect == "standardised-difference":
        return _hedges_g(means, sds, sizes)
    for arm in {"lift": _ARMS[1:], "log-mean-ratio": _ARMS}.get(str(settings.effect), ()):
        problem = f"a {settings.effect} needs a positive mean, but this is {{value}}; use --effect difference"
        columns.refuse(f"{arm}_mean", (pl.col(f"{arm}_mean") <= 0) & (pl.col(f"{arm}_size") > 0), problem)
    return _compared(means, sds**2 / sizes, settings.effect)


def _compared(means: np.ndarray, variances: np.ndarray, effect: str | None) -> dict[str, pl.Series]:
    """By the delta method, from each arm's mean and the variance of that."""
    (treatment, control), (first, second) = means, variances
    with np.errstate(divide="ignore", invalid="ignore"):  # in an arm that has no members
        if effect == "difference":
            return _estimates(treatment - control, first + second)
        if effect == "lift":
            ratio = treatment / control
            return _estimates((treatment - control) / control, (first + ratio**2 * second) / control**2)
        return _estimates(np.log(treatment / control), first / treatment**2 + second / control**2)


def _hedges_g(means: np.ndarray, sds: np.ndarray, sizes: np.ndarray) -> dict[str, pl.Series]:
    """The difference over the pooled sd, times Γ(m/2) / (√(m/2) Γ((m - 1)/2)) for m degrees of freedom."""
    df = np.where((total := sizes.sum(axis=0)) > 3, total - 2, np.nan)
    pooled_sd = np.sqrt(((sizes - 1) * sds**2).sum(axis=0) / df)
    distinct, places = np.unique(df, return_inverse=True)
    logs = [math.lgamma(m / 2) - math.lgamma((m - 1) / 2) - math.log(m / 2) / 2 for m in distinct]
    g = np.exp(logs)[places] * (means[0] - means[1]) / pooled_sd
    return _estimates(g, (1 / sizes).sum(axis=0) + g**2 / (2 * total))


def _estimates(estimate: np.ndarray, variance: np.ndarray) -> dict[str, pl.Series]:
    return {
        "estimate": pl.Series(np.where(np.isnan(variance), np.nan, estimate)),
        "se": pl.Series(variance**0.5),
    }


def _by_arm(columns: Columns, part: str) -> np.ndarray:
    return np.array([columns.frame[f"{arm}_{part}"].to_numpy() for arm in _ARMS])


def _require_effect(settings: Settings, given: str, own: tuple[str, ...]) -> None:
    if settings.effect not in (suited := ("difference", "lift", *own)):
        raise ValueError(f"for two arms' {given}, choose an --effect among {', '.join(suited)}")


def _require_finite(columns: Columns, roles: Collection[str], non_negative: Collection[str]) -> None:
    for role in roles:
        columns.refuse(role, pl.col(role).is_infinite(), "{value} is not finite")
    for role in non_negative:
        columns.refuse(role, pl.col(role) < 0, "{value} is negative")


def _has_means(settings: Settings, header: Collection[str]) -> bool:
    """The columns decide if they can, so that an effect which does not suit them is named as the mistake."""
    if settings.effect and ("treatment_mean" in header) != ("treatment_events" in header):
        return "treatment_mean" in header
    return settings.effect in ("log-mean-ratio", "standardised-difference") or (
        settings.effect in ("difference", "lift") and "treatment_mean" in header
    )


MEANS = StandIn(_MEAN_ROLES, ("estimate", "se"), _from_means, _has_means)
EVENTS = StandIn(
    _EVENT_ROLES,
    ("estimate", "se"),
    _from_events,
    lambda settings, header: bool(settings.effect) or {*_EVENT_ROLES} <= {*header},
    _on_empty_cells,
)
