"""Encodings from a mixed model that has a random intercept for each column."""

import math
import warnings

import numpy as np

from jaxbayes import distributions, likelihoods
from jaxbayes.core.status import NumericalWarning, Status
from jaxbayes.inference.fit import fit
from jaxbayes.inference.mixed.design import MAX_PARAMETERS
from jaxbayes.inference.mixed.result import MixedFit
from jaxbayes.sklearn.sample import Sample
from jaxbayes.sklearn.separate import encode_separately


def encode_jointly(sample: Sample) -> list[np.ndarray]:
    """For each column, the encodings of its levels and then that of an unseen one."""
    alike, alone = _sort_columns(sample)
    tables = dict(zip(alone, encode_separately(sample.columns(alone)), strict=True))
    count = math.ceil(len(alike) / MAX_PARAMETERS)
    for part in np.array_split(list(alike), count) if count else ():
        for k, table in zip(part, _encode(sample.columns(list(part))), strict=True):
            for twin in alike[k]:
                tables[twin] = np.full(sample.sizes[twin] + 1, table[-1])
                tables[twin][sample.codes[twin]] = table[sample.codes[k]]
    return [tables[k] for k in range(len(sample.codes))]


def _sort_columns(sample: Sample) -> tuple[dict[int, list[int]], list[int]]:
    """The model's columns, each with all that group the rows as it does; and those to be fitted alone.

    A constant column explains nothing. One that determines the target, as an ID does, leaves no residual.
    """
    groupings: dict[bytes, list[int]] = {}
    alone, rows = [], np.arange(len(sample.target))
    for k, (codes, size) in enumerate(zip(sample.codes, sample.sizes, strict=True)):
        first = np.full(size, len(rows))
        np.minimum.at(first, codes, rows)
        leaders = first[codes]
        if not leaders.any() or np.array_equal(sample.target[leaders], sample.target):
            alone.append(k)
        else:
            groupings.setdefault(leaders.tobytes(), []).append(k)
    return {columns[0]: columns for columns in groupings.values()}, alone


def _encode(sample: Sample) -> list[np.ndarray]:
    """The expected target of a row of which only one column is known."""
    # A fit would take a target that varies only in its last digits for a constant.
    origin = 0 if sample.is_indicator else sample.target[0]
    fitted = _fit(sample._replace(target=sample.target - origin))
    if fitted.status & Status.NOT_CONVERGED:
        warnings.warn("the joint fit did not converge; try joint=False", NumericalWarning, stacklevel=2)
    total = sum(x.item() for x in fitted.covariances.values())
    tables = []
    for (name, labels), size in zip(fitted.levels.items(), sample.sizes, strict=True):
        seen = np.array(labels, int)
        mean = np.full(size + 1, origin + fitted.coefficients.item())
        mean[seen] += fitted.effects[name][:, 0]
        if sample.is_indicator:
            # An effect's sd includes the intercept's error, which cancels in their sum.
            own = fitted.effect_sds[name][:, 0] ** 2 - fitted.standard_errors["coefficients"] ** 2
            variance = np.full(size + 1, total)
            variance[seen] += np.maximum(own, 0) - fitted.covariances[name].item()
            mean = np.asarray(
                distributions.Transformed(distributions.Normal(mean, np.sqrt(variance)), "logit").mean
            )
        tables.append(mean)
    return tables


def _fit(sample: Sample) -> MixedFit:
    data: likelihoods.Likelihood
    if sample.is_indicator:
        codes, cells = _cells(sample)
        successes, trials = (np.bincount(cells, x) for x in (sample.weight * sample.target, sample.weight))
        data, method = likelihoods.Binomial(successes, trials), "ml"
    else:
        codes, data, method = sample.codes, likelihoods.Normal(sample.target, sample.weight**-0.5), "reml"
    columns = {f"x{k}": column for k, column in enumerate(codes)}
    formula = " + ".join(f"(1 | {name})" for name in columns)
    # Where the columns together determine the target, a variance stops at its bound, and the means stand.
    with warnings.catch_warnings(action="ignore", category=NumericalWarning):
        return fit(
            data,
            distributions.Normal,
            formula=formula,
            covariates=columns,
            method=method,
            fit_noise=not sample.is_indicator,
        )


def _cells(sample: Sample) -> tuple[list[np.ndarray], np.ndarray]:
    """The distinct combinations of levels, and each row's. Rows that share one add up to one binomial row."""
    order = np.lexsort(sample.codes)
    is_new = np.append(True, np.any([np.diff(codes[order]) != 0 for codes in sample.codes], axis=0))
    cells = np.empty_like(order)
    cells[order] = np.cumsum(is_new) - 1
    return [codes[order[is_new]] for codes in sample.codes], cells
