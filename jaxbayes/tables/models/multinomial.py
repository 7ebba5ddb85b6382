"""Counts of each group's members in several categories."""

lazy import numpy as np

from jaxbayes.tables.models.record import HYPERPRIOR_OPTIONS, METHODS, Model
from jaxbayes.tables.options.schema import Settings
lazy from jaxbayes import likelihoods
lazy from jaxbayes.inference.conjugate_fit import MAX_CATEGORIES
lazy from jaxbayes.tables.input.columns import Columns
lazy from jaxbayes.tables.input.labels import each_with, index_components, index_labels
lazy from jaxbayes.tables.models import pooling, predictive


def _pool(columns: Columns, _: Settings, known: list[str] | None) -> pooling.Groups:
    """Counts add up within a group and category."""
    pooling.require_whole(columns, "count")
    pooling.require_valid(columns, likelihoods.Poisson, "count")
    groups, rows = index_labels(columns.frame["group"])
    categories, cells = index_components(columns, "category", known)
    shape = len(groups), len(categories)
    if not 2 <= shape[1] <= MAX_CATEGORIES or shape[0] * shape[1] > pooling.MAX_CELLS:
        raise ValueError(
            f"the multinomial model takes 2 to {MAX_CATEGORIES:,} categories and up to {pooling.MAX_CELLS:,} "
            f"cells, but got {shape[0]:,} groups of {shape[1]:,} categories"
        )
    values = columns.frame["count"].to_numpy()
    counts = np.bincount(rows * shape[1] + cells, values, shape[0] * shape[1]).reshape(shape)
    totals, labels = counts.sum(axis=1, keepdims=True), each_with(groups.to_frame(), categories)
    missing = int(np.isnan(values).sum())
    return pooling.Groups(likelihoods.Multinomial(counts), labels, counts / totals, totals, missing)


MULTINOMIAL = Model(
    numbers=("count",),
    priors={"dirichlet": METHODS},
    pool=_pool,
    predict=lambda rows, settings: predictive.of_successes(rows, predictive.GROUP_WEIGHT, settings.level),
    labels=("group", "category"),
    options=HYPERPRIOR_OPTIONS,
    no_data=0.0,  # a missing count would blank its whole group
    has_proper_hyperprior=True,
)
