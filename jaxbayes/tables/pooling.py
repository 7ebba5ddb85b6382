"""From rows to groups: each model's likelihood, with the rows that share a group pooled."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from jaxbayes import likelihoods
from jaxbayes.core.rules import InvalidValueError
from jaxbayes.distributions import StudentT
from jaxbayes.inference.conjugate_fit import MAX_CATEGORIES
from jaxbayes.tables.columns import Columns
from jaxbayes.tables.labels import each_with, index_components, index_labels

MAX_CELLS = 10**8


class Groups(NamedTuple):
    """The data of each group, in order of first appearance."""

    data: likelihoods.Likelihood
    labels: pl.DataFrame
    """One row for each row of the result."""
    raw: np.ndarray
    weight: np.ndarray
    missing_rows: int
    """How many of the input's rows had a missing value."""
    notes: tuple[str, ...] = ()
    """What the summary should say about how the rows were read."""


def pool_counts(
    likelihood: Callable[..., likelihoods.Likelihood], count: str, weight: str
) -> Callable[[Columns], Groups]:
    """Counts and their weights add up."""

    def pool(columns: Columns) -> Groups:
        _require_whole(columns, count)
        if weight == "trials":
            _require_whole(columns, weight)
        labels, (counts, weights), missing = _pooled(
            columns, likelihood, {count: pl.col(count).sum(), weight: pl.col(weight).sum()}
        )
        return Groups(likelihood(counts, weights), labels, counts / weights, weights, missing)

    return pool


def pool_normal(columns: Columns) -> Groups:
    """Estimates pool by their precisions."""
    estimate, se = pl.col("estimate"), pl.col("se")
    if "df" in columns.frame.columns:
        return _with_student_noise(columns)
    if "group" in columns.names:
        first_exact = estimate.filter((se == 0) & estimate.is_not_nan()).first().over("group")
        conflict = (se == 0) & estimate.is_not_nan() & (estimate != first_exact)
        columns.refuse("estimate", conflict, "{value} has se 0, but so has another value in its group")
    # Weights relative to the best row's, so that an exact row takes all the weight.
    weight = pl.when(se == se.min()).then(1.0).otherwise((se.min() / se) ** 2)
    pooled = {"estimate": (weight * estimate).sum() / weight.sum(), "se": se.min() / weight.sum().sqrt()}
    labels, (estimates, errors), missing = _pooled(columns, likelihoods.Normal, pooled)
    return Groups(likelihoods.Normal(estimates, errors), labels, estimates, errors**-2.0, missing)


def _with_student_noise(columns: Columns) -> Groups:
    """An se that is itself an estimate, with df degrees of freedom."""
    frame, ignore = columns.frame, "to take each se as exact, use --column df=none"
    _check(columns, likelihoods.Normal, ["estimate", "se"])
    columns.refuse(
        "group", ~frame["group"].is_first_distinct(), f"rows that have a df cannot be pooled; {ignore}"
    )
    columns.refuse("df", frame["df"] <= 0, "df must be positive, but is {value}")
    columns.refuse("se", frame["se"] == 0, f"an se that has a df must be positive; {ignore}")
    estimate, se, df = (frame[role].to_numpy() for role in ("estimate", "se", "df"))
    missing = np.isnan(estimate) | np.isnan(se) | np.isnan(df)
    noise = StudentT(np.where(missing, 1, df)[:, None])
    data = likelihoods.Location(np.where(missing, np.nan, estimate)[:, None], noise, se[:, None])
    return Groups(data, frame.select("group"), estimate, se**-2.0, int(missing.sum()))


def pool_variance(columns: Columns) -> Groups:
    """Variances pool by their degrees of freedom."""
    df = pl.col("df")
    pooled = {"variance": (df * pl.col("variance")).sum() / df.sum(), "df": df.sum()}
    labels, (variances, dfs), missing = _pooled(columns, likelihoods.Variance, pooled)
    return Groups(likelihoods.Variance(variances, dfs), labels, variances, dfs, missing)


def pool_multinomial(columns: Columns, known: list[str] | None = None) -> Groups:
    """Counts add up within a group and category."""
    _require_whole(columns, "count")
    _check(columns, likelihoods.Poisson, ["count"])
    groups, rows = index_labels(columns.frame["group"])
    categories, cells = index_components(columns, "category", known)
    shape = len(groups), len(categories)
    if not 2 <= shape[1] <= MAX_CATEGORIES or shape[0] * shape[1] > MAX_CELLS:
        raise ValueError(
            f"the multinomial model takes 2 to {MAX_CATEGORIES:,} categories and up to {MAX_CELLS:,} cells, "
            f"but got {shape[0]:,} groups of {shape[1]:,} categories"
        )
    values = columns.frame["count"].to_numpy()
    counts = np.bincount(rows * shape[1] + cells, values, shape[0] * shape[1]).reshape(shape)
    totals = counts.sum(axis=1, keepdims=True)
    labels = each_with(groups.to_frame(), categories)
    return Groups(
        likelihoods.Multinomial(counts), labels, counts / totals, totals, int(np.isnan(values).sum())
    )


def _pooled(
    columns: Columns, likelihood: Callable[..., likelihoods.Likelihood], pooled: dict[str, pl.Expr]
) -> tuple[pl.DataFrame, list[np.ndarray], int]:
    """Each group's label and pooled values, and the number of rows that had a missing value."""
    _check(columns, likelihood, list(pooled))
    frame, missing = columns.frame, columns.count_incomplete(list(pooled))
    if "group" in columns.names and frame["group"].n_unique() < frame.height:
        sums = frame.drop_nans(list(pooled)).group_by("group").agg(**pooled)
        frame = (
            frame.select("group")
            .unique(maintain_order=True)
            .join(sums, "group", "left", maintain_order="left")
        )
    return frame.select("group"), [frame[role].to_numpy() for role in pooled], missing


def _check(columns: Columns, likelihood: Callable[..., likelihoods.Likelihood], roles: list[str]) -> None:
    """Apply the likelihood's own rules before pooling can hide a bad row."""
    with in_users_terms(columns):
        likelihood(*(columns.frame[role].to_numpy() for role in roles))


@contextlib.contextmanager
def in_users_terms(columns: Columns) -> Iterator[None]:
    """Reword a complaint about a role's whole column with the user's row and column."""
    try:
        yield
    except InvalidValueError as error:
        problem = f"{error.argument} must {error.requirement}, but is {error.value:.15g}"
        raise columns.complain(error.argument, error.index[0], problem) from None


def _require_whole(columns: Columns, role: str) -> None:
    values = columns.frame[role]
    columns.refuse(role, values.is_finite() & (values != values.floor()), "{value} is not a whole number")
