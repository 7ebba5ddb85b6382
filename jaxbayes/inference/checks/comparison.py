"""`compare`: which prior best predicts rows that it was not fitted to."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.core.layout import flatten
from jaxbayes.core.precision import ArrayLike, public
from jaxbayes.core.records import is_traced
from jaxbayes.distributions import Mixture
from jaxbayes.distributions.layouts import Layout
from jaxbayes.inference.checks.leave_one_out import MANY_ROWS, flat_rows, leave_one_out, take
from jaxbayes.inference.engines.choose import log_marginal, require_likelihood
from jaxbayes.inference.evidence import frequencies
from jaxbayes.inference.fit import fit
from jaxbayes.inference.request import Prior, checked_weights
from jaxbayes.inference.result import Fit
from jaxbayes.likelihoods import Likelihood

_FOLDS, _REFITS = 3, 2
_STRONG_PULL = 2.0  # what a row adds to its own log density by being in the fit
CLEAR_ERRORS, CLEAR_GAP = 2, 4  # in standard errors and in log score, for a prior to be clearly worse
_FEWEST_GROUPS = 2 * _FOLDS


class Comparison(NamedTuple):
    """What `compare` returns. Each field has an entry for each prior, in the order given."""

    names: tuple[str, ...]
    score: np.ndarray
    """Σ log p(yᵢ | other rows). Higher is better."""
    difference: np.ndarray
    """The score less the best one."""
    se: np.ndarray
    """The standard error of the difference: √n times the sd of the rows' own differences."""
    held_out: tuple[str, ...]
    """How the rows were held out."""

    @property
    def best(self) -> int:
        """The position of the prior with the highest score."""
        return int(np.argmax(self.score))

    @property
    def close(self) -> np.ndarray:
        """Which priors are within two standard errors of the best, or within 4 of it.

        Priors that predict alike differ by about 1 for each parameter, with an se that may be near zero.
        """
        return self.difference >= -np.fmax(CLEAR_ERRORS * self.se, CLEAR_GAP)

    def __repr__(self) -> str:
        width = max(map(len, ("prior", *self.names)))
        lines = [f"{'prior':<{width}}  {'log score':>12}  {'difference':>10}  {'se':>7}  held out"]
        for i in np.argsort(-self.score, stable=True):
            figures = f"{self.score[i]:12.2f}  {self.difference[i]:10.2f}  {self.se[i]:7.2f}"
            lines.append(f"{self.names[i]:<{width}}  {figures}  {self.held_out[i]}")
        return "\n".join(lines)


def compare(
    data: Likelihood | Fit,
    priors: Sequence[Prior] | Mapping[str, Prior],
    *,
    weights: ArrayLike | None = None,
    **options: Any,
) -> Comparison:
    """The held-out log score of each prior, and the standard error of its difference from the best.

    A prior with a few parameters takes one fit, from which each row is then left out, and up to two more
    for outliers. A learned prior, or one of vectors, takes three fits, each without a third of the rows.

    Args:
        data: the rows; or a fit, such as that of `shrink`, for its rows and their frequencies.
        priors: anything that `fit` takes as a prior. A mapping gives them names.
        weights: how many identical rows each row stands for.
        options: for every call of `fit`, such as `method`.

    Example:
        >>> data = likelihoods.Poisson([0, 0, 1, 1, 2, 0, 40, 38, 45, 1, 41, 36, 0, 2, 39, 44, 1, 42])
        >>> jb.compare(data, [dist.Gamma, dist.Nonparametric]).best
        1
    """
    if isinstance(data, Fit):
        if data.basis is not None and "covariates" not in options:
            raise ValueError("this fit has covariates; pass them again, or covariates=None to do without")
        return compare(data.data, priors, weights=data.weights if weights is None else weights, **options)
    if hasattr(data, "layout"):
        raise TypeError("a mixed model has only the normal prior, so there is none to compare it with")
    require_likelihood(data)
    if is_traced((data, weights)):
        raise TypeError("compare needs concrete data, so call it outside jit, vmap and grad")
    if not isinstance(priors, Sequence | Mapping) or isinstance(priors, str) or not priors:
        raise TypeError(f"priors must be a list of priors, but got {priors!r}")
    names = tuple(priors if isinstance(priors, Mapping) else map(_name, priors))
    given = None if weights is None else checked_weights(weights, data)
    data, given = jax.tree.map(np.asarray, (data, given))
    counts = np.broadcast_to(frequencies(data, given), data.batch_shape).ravel().astype(float)
    if counts.sum() < _FEWEST_GROUPS:
        raise ValueError(
            f"comparing priors needs {_FEWEST_GROUPS} groups with data, but got {counts.sum():g}"
        )

    listed = list(priors.values() if isinstance(priors, Mapping) else priors)
    all_by_folds = bool(data.event_shape) or options.get("method") == "moments"
    folds = _folds(data, counts) if all_by_folds or any(map(_is_learned, listed)) else counts[None]
    logs, held_out = zip(
        *(
            _by_folds(data, x, folds, options)
            if all_by_folds or _is_learned(x)
            else _by_rows(data, x, given, options)
            for x in listed
        ),
        strict=True,
    )
    return Comparison(names, *_scores([np.where(folds > 0, x, 0) for x in logs], folds), held_out)


def _scores(logs: list[np.ndarray], counts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each prior's total, its difference from the best, and the standard error of that."""
    score, size = np.array([np.vdot(counts, x) for x in logs]), counts.sum()
    gaps = score - score.max()
    with np.errstate(invalid="ignore"):  # a prior may rule a row out
        squares = np.array([np.vdot(counts, (x - logs[score.argmax()]) ** 2) for x in logs])
        return score, gaps, np.sqrt(np.maximum(size * squares - gaps**2, 0) / (size - 1))


def _name(prior: Any) -> str:
    return getattr(prior, "__name__", type(prior).__name__)


def _is_learned(prior: Any) -> bool:
    return issubclass(prior if isinstance(prior, type) else type(prior), Layout | Mixture)


def _by_rows(data: Likelihood, prior: Any, weights: Any, options: dict[str, Any]) -> tuple[Any, str]:
    """Each row's log density without it. With too few nodes or too many rows, AIC's penalty stands in."""
    fitted: Any = fit(data, prior, weights=weights, **options)
    counts, is_bayes = flat_rows(fitted)[1], fitted.method == "bayes"
    seen = np.ravel(log_marginal(fitted.fitted_data, fitted.prior))
    if len(counts) > MANY_ROWS or (is_bayes and fitted.prior.size == 1):
        if is_bayes:
            size = fitted.grid.inner.shape[-1] + fitted.model.has_spread
        else:
            size = fitted.minimum.free.sum()
        return seen - size / counts.sum(), "each row, to first order"
    logs = np.array(public(leave_one_out)(fitted).log_densities)
    # Without an influential row, the hyperparameters may lie beyond all the nodes.
    pulls = np.where(counts > 0, seen - logs, 0)
    for row in np.argsort(-pulls)[: min(_REFITS, np.sum(pulls > _STRONG_PULL))]:
        rest = np.maximum(counts - (np.arange(len(counts)) == row), 0).reshape(data.batch_shape)
        without = fit(data, prior, weights=rest, **options)
        logs[row] = np.ravel(log_marginal(without.fitted_data, without.prior))[row]
    return logs, "each row"


def _folds(data: Likelihood, counts: np.ndarray) -> np.ndarray:
    """How often each flat row counts in each fold. Sorting makes that independent of the rows' order."""
    estimates = np.broadcast_to(data.rough()[0], data.batch_shape + data.event_shape)
    order = np.argsort(estimates.reshape(len(counts), -1)[:, 0])
    whole, random = np.ceil(counts).astype(int), np.random.default_rng(0)
    folds, left = np.zeros((_FOLDS, len(counts))), whole[order]
    for index, fold in enumerate(folds):
        fold[order] = taken = random.multivariate_hypergeometric(left, left.sum() // (_FOLDS - index))
        left = left - taken
    return folds * (counts / np.maximum(whole, 1))


def _by_folds(data: Likelihood, prior: Any, folds: Any, options: dict[str, Any]) -> tuple[Any, str]:
    """The log densities of each fold's rows, under a fit to the other folds."""
    flat, logs = flatten(data, data.batch_shape), np.zeros_like(folds)
    for held, own in zip(folds, logs, strict=True):
        rest = folds.sum(axis=0) - held
        train, test = np.flatnonzero(rest), np.flatnonzero(held)
        fitted = fit(take(flat, train), prior, weights=rest[train], **options)
        own[test] = log_marginal(
            take(flat, test).with_noise_correlation(fitted.noise_correlation), fitted.prior
        )
    return logs, f"{_FOLDS} folds"
