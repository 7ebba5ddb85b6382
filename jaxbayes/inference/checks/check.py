"""`check`: whether each row lies where the other rows would predict it."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.polynomial.legendre import legvander

from jaxbayes import likelihoods
from jaxbayes.core.layout import flatten
from jaxbayes.core.precision import public
from jaxbayes.distributions.mixture_block import MixtureBlock
from jaxbayes.inference.checks.leave_one_out import MANY_ROWS, as_block, flat_rows, leave_one_out, take
from jaxbayes.inference.checks.replicates import Random, raw_estimates, replicate, scalar_rows
from jaxbayes.inference.marginal.conjugate import SCALAR_MODELS
from jaxbayes.inference.result import Fit, require_single_fit
from jaxbayes.numerics.tails import ndtr, ndtri
lazy from jaxbayes.inference.checks.levels import level_scores
lazy from jaxbayes.inference.mixed.result import MixedFit

_LEAST_DRAWS = 64  # for each row
_MOST_CELLS = 2**13  # rows times their components or values
_FEW_BEYOND, _TAIL_DRAWS = 4, 16
_FALSE_ALARMS = 0.01
_FEWEST_GROUPS = 3
_MODELS = (*SCALAR_MODELS, likelihoods.Location, likelihoods.Multinomial, likelihoods.MultivariateNormal)
COUNTS = (likelihoods.Binomial, likelihoods.Poisson, likelihoods.NegativeBinomial, likelihoods.Multinomial)
# What a positive and a negative sum mean, for each Legendre polynomial and then for two times the weight.
_PATTERNS = (
    ("the estimates are higher than it predicts", "the estimates are lower than it predicts"),
    ("most estimates vary more than it predicts", "most estimates vary less than it predicts"),
    ("the estimates are more skewed to the right", "the estimates are more skewed to the left"),
    (
        "the estimates have heavier tails, or a sharper peak",
        "the estimates have lighter tails, or form clusters",
    ),
    ("precise estimates are higher than noisy ones", "precise estimates are lower than noisy ones"),
    ("precise estimates vary more than it predicts", "noisy estimates vary more than it predicts"),
)


class Check(NamedTuple):
    """What `check` returns."""

    rows: np.ndarray
    """The flat positions of the rows that were checked. A row with a frequency is repeated."""
    scores: Any
    """Φ⁻¹ of their `quantiles`, which are standard normal if the model is right."""
    findings: tuple[str, ...]
    """How the data depart from the model, in words. Empty if they do not."""

    @property
    def quantiles(self) -> Any:
        """P(Yᵢ ≤ yᵢ | y₋ᵢ), with ties broken at random."""
        return ndtr(self.scores)


def check(fit: Fit | MixedFit, draws: int = 2**17, *, factor: str | None = None) -> Check:
    """Leave each row out, and find the quantile of its raw estimate in what the other rows predict.

    The quantiles are ranks among seeded simulations, for a seeded sample if the rows are many. The rows
    share the `draws`, and those in the tails get as many again. Neyman's smooth test looks for a wrong
    shape, and Simes' test for outliers.

    Args:
        fit: one concrete fit, with its rows.
        draws: how many simulations the rows share.
        factor: for a mixed model, the one whose levels are the rows.

    Example:
        >>> estimates = [0.1, -0.2, 0.3, 0.0, -0.1, 0.2, -0.3, 0.1, 0.0, -0.2, 0.2, 5.0]
        >>> jb.check(jb.fit(likelihoods.Normal(estimates, 0.2), dist.Normal)).findings[0]
        '1 of 12 estimates lies farther out than it allows'
    """
    if isinstance(fit, Fit) or not isinstance(fit, MixedFit):  # the first test spares a lazy import
        require_single_fit(fit, "check")
        if factor is not None:
            raise ValueError("factor is for a mixed model")
        run: Any = functools.partial(_check, draws=draws)
    else:
        fit, run = fit.concrete(), functools.partial(_check_levels, factor=fit.place_of(factor))
    if reason := why_unchecked(fit, factor):
        raise ValueError(f"this fit cannot be checked, as {reason}")
    return public(run)(jax.device_get(fit))


def why_unchecked(fit: Fit | MixedFit, factor: str | None = None) -> str:
    """Why the fit cannot be checked, or an empty string if it can."""
    if not isinstance(fit, Fit):
        if fit.response:
            return "it is a mixed model whose rows are not normal"
        if (k := fit.place_of(factor)) == len(fit.layout.factors):
            return "the effects of a drift are not independent"
        known = np.isfinite(public(lambda x: level_scores(x, k))(fit.concrete())[0]).sum(axis=0).max()
        is_too_few = known < _FEWEST_GROUPS
        return f"fewer than {_FEWEST_GROUPS} levels have data and a variance" if is_too_few else ""
    if not isinstance(fit.data, _MODELS):
        return f"{type(fit.data).__name__} data cannot be simulated"
    data, counts = flat_rows(fit)
    if counts.sum() < _FEWEST_GROUPS:
        return f"it has fewer than {_FEWEST_GROUPS} groups with data"
    if isinstance(data, COUNTS):
        total, weight = take(data, np.flatnonzero(counts)[:MANY_ROWS]).statistics()
        if np.any(total % 1) or (isinstance(data, likelihoods.Binomial) and np.any(weight % 1)):
            return "its counts are not whole numbers"
    return ""


def sample_of(fit: Fit, random: Random) -> tuple[np.ndarray, Any, MixtureBlock]:
    """Rows that stand for the fit's groups: their positions, their `scalar_rows` and their fitted priors."""
    data, counts = flat_rows(fit)
    width = max(math.prod(x.shape[1:2]) for x in jax.tree.leaves(data))
    ends = np.cumsum(counts)
    groups = int(ends[-1])
    places = random.choice(groups, min(groups, MANY_ROWS, max(_MOST_CELLS // width, 16)), replace=False)
    rows = np.searchsorted(ends, np.sort(places) + 0.5)
    prior = flatten(fit.prior, fit.data.batch_shape, keep_shared=True)
    return rows, scalar_rows(take(data, rows)), as_block(take(prior, rows))


def _check(fit: Fit, draws: int) -> Check:
    random = np.random.default_rng(0)
    rows, data, priors = sample_of(fit, random)
    if math.prod(fit.data.batch_shape) <= MANY_ROWS and not fit.data.event_shape:
        priors = take(leave_one_out(fit).priors, rows, axis=1)
    quantiles, scores = _rank(data, priors, draws, random)
    weights = np.broadcast_to(raw_estimates(data)[1], scores.shape)
    findings = (*_outliers(scores, len(rows) < flat_rows(fit)[1].sum() - 1), *_patterns(quantiles, weights))
    return Check(rows, scores.reshape(len(rows), *fit.data.event_shape), findings)


def _check_levels(fit: MixedFit, factor: int) -> Check:
    """All levels are searched for outliers, and a sample of them for patterns."""
    scores, weights = level_scores(fit, factor)
    rows = np.flatnonzero(np.isfinite(scores).any(axis=1))
    some = np.random.default_rng(0).permutation(rows)[:MANY_ROWS]
    findings = *_outliers(scores, False), *_patterns(ndtr(scores[some]), weights[some].round(6))
    return Check(rows, scores[rows], findings)


def _rank(data: Any, priors: MixtureBlock, budget: int, random: Random) -> tuple[Any, Any]:
    """Quantiles that are exactly uniform under the model, and normal scores that are finer in the tails."""
    observed = raw_estimates(data)[0]
    draws = max(budget // max(x.size for x in jax.tree.leaves(data)), _LEAST_DRAWS)
    simulated = replicate(data, priors, draws, random)
    below, above = (simulated < observed).sum(axis=0), (simulated > observed).sum(axis=0)
    quantiles = (below + random.random(below.shape) * (draws - below - above + 1)) / (draws + 1)
    quantiles = np.where(np.isnan(observed), np.nan, quantiles)
    scores = ndtri(quantiles)
    is_far = np.maximum(below, above) > draws - _FEW_BEYOND
    far = np.flatnonzero(is_far.any(axis=1))
    if 0 < len(far) <= len(observed) // 2:  # these rows now share all the draws
        finer = _rank(take(data, far), take(priors, far, axis=1), budget, random)[1]
        scores[far] = np.where(is_far[far], finer, scores[far])
    else:
        beyond = np.maximum(below, above) == draws
        scores[beyond] = _extrapolated(simulated[:, beyond], observed[beyond])
    return quantiles, scores


def _extrapolated(simulated: np.ndarray, observed: np.ndarray) -> Any:
    """The scores of values beyond all their draws, from Hill's conservative estimate of a power tail."""
    middle = np.median(simulated, axis=0)
    sign, reach = np.sign(observed - middle), abs(observed - middle)
    top = np.sort(sign * (simulated - middle), axis=0)[-_TAIL_DRAWS:]
    # Tied counts would give an infinite power, so it is at most that of a normal tail.
    power = np.fmin(1 / np.log(top / top[0]).mean(axis=0), 2 * math.log(len(simulated)))
    tail = np.where(top[-1] > 0, (top[-1] / reach) ** power, 1) / len(simulated)
    return -sign * ndtri(np.maximum(tail, np.finfo(float).tiny))


def _outliers(scores: np.ndarray, is_sample: bool) -> Iterator[str]:
    """The discoveries of Benjamini and Hochberg. There are none unless Simes' test rejects."""
    tails = np.sort(2 * ndtr(-abs(scores[~np.isnan(scores)])))
    found = np.flatnonzero(tails <= _FALSE_ALARMS / 2 * np.arange(1, len(tails) + 1) / len(tails))
    if found.size:
        count, among = found[-1] + 1, f"{len(tails):,}{' sampled' * bool(is_sample)} estimates"
        yield f"{count:,} of {among} {'lies' if count == 1 else 'lie'} farther out than it allows"


def _patterns(quantiles: Any, weights: np.ndarray) -> Iterator[str]:
    """The largest component of Neyman's smooth test, if it is significant. Fitting makes it conservative."""
    known = ~np.isnan(quantiles)
    terms = legvander(2 * quantiles - 1, 4)[..., 1:] * np.sqrt(2 * np.arange(1, 5) + 1)
    ranks = np.searchsorted(np.sort(weights, axis=None), weights) * known
    ranks = (ranks - ranks.sum(axis=0) / known.sum(axis=0)) * known
    sums = np.concatenate(
        [
            np.nansum(terms, axis=0).T / np.sqrt(known.sum(axis=0)),
            np.nansum(terms[..., :2] * ranks[..., None], axis=0).T / np.linalg.norm(ranks, axis=0),
        ]
    )
    pattern, component = np.unravel_index(np.nanargmax(abs(sums)), sums.shape)
    if 2 * ndtr(-abs(sums[pattern, component])) < _FALSE_ALARMS / 2 / sums.size:
        yield _PATTERNS[pattern][int(sums[pattern, component] < 0)]
