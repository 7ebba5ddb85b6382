"""From rows to groups: what the models' pooling shares."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import polars as pl

from jaxbayes import likelihoods
from jaxbayes.core.rules import InvalidValueError
from jaxbayes.tables.input.columns import Columns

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
    numbers: Mapping[str, np.ndarray] = {}
    """Each group as one row of the input, if it can be."""


class Pooled(NamedTuple):
    """One row for each group."""

    labels: pl.DataFrame
    numbers: dict[str, np.ndarray]
    missing_rows: int

    def groups(self, data: likelihoods.Likelihood, raw: np.ndarray, weight: np.ndarray) -> Groups:
        """With what a model makes of the numbers."""
        return Groups(data, self.labels, raw, weight, self.missing_rows, numbers=self.numbers)


def pooled(columns: Columns, **sums: pl.Expr) -> Pooled:
    """Each role's value for a whole group, from its complete rows."""
    frame, missing = columns.frame, columns.count_incomplete(list(sums))
    if "group" in columns.names and frame["group"].hash().n_unique() < frame.height:
        complete = frame.drop_nans(list(sums)).group_by("group").agg(**sums)
        labels = frame.select("group").unique(maintain_order=True)
        frame = labels.join(complete, "group", "left", maintain_order="left")
    return Pooled(frame.select("group"), {role: frame[role].to_numpy() for role in sums}, missing)


def weighted_mean(columns: Columns, value: str, weight: str) -> Pooled:
    """Values pool by their weights, which add up."""
    total = pl.sum(weight)
    return pooled(columns, **{value: (pl.col(weight) * pl.col(value)).sum() / total, weight: total})


def require_valid(columns: Columns, likelihood: Callable[..., likelihoods.Likelihood], *roles: str) -> None:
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


def require_whole(columns: Columns, *roles: str) -> None:
    """Raise for a count that has a fraction."""
    for role in roles:
        values = columns.frame[role]
        columns.refuse(role, values.is_finite() & (values != values.floor()), "{value} is not a whole number")
