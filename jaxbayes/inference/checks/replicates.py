"""Raw estimates that rows might have had under their priors. NumPy draws them, so nothing is compiled."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxbayes import distributions as dist
from jaxbayes import likelihoods
from jaxbayes.core.layout import flatten
from jaxbayes.core.records import map_numbers
from jaxbayes.distributions.mixture_block import MixtureBlock
from jaxbayes.inference.checks.leave_one_out import take

type Random = np.random.Generator

_LARGEST = 1e15  # for a shape, as a point mass has an infinite one, and for a Poisson mean
_STANDARD: dict[type, Callable[[Random, Any, Any], Any]] = {
    dist.Normal: lambda random, _, size: random.standard_normal(size),
    dist.StudentT: lambda random, prior, size: random.standard_t(prior.df, size),
    dist.Cauchy: lambda random, _, size: random.standard_cauchy(size),
    dist.Laplace: lambda random, _, size: random.laplace(size=size),
    dist.Logistic: lambda random, _, size: random.logistic(size=size),
    dist.Uniform: lambda random, _, size: random.uniform(-1, 1, size),
    dist.Horseshoe: lambda random, _, size: random.standard_cauchy(size) * random.standard_normal(size),
}


def scalar_rows(data: Any) -> Any:
    """Flat rows with a last axis of components, each as data of its own. A scalar has one."""
    match data:
        case likelihoods.Multinomial():
            return likelihoods.Binomial.unchecked(successes=data.counts, trials=data.counts.sum(-1)[:, None])
        case likelihoods.MultivariateNormal():
            estimate, se = data.rough()
            return likelihoods.Normal.unchecked(estimate=np.where(data.observed, estimate, np.nan), se=se)
    return map_numbers(lambda x, _: x[:, None], data)


def raw_estimates(data: Any) -> tuple[Any, Any]:
    """Each row's own estimate, and a weight that does not depend on it."""
    if isinstance(data, likelihoods.Location):
        present = ~np.isnan(np.asarray(data.y))
        return np.nansum(data.y, -1) / present.sum(-1), (present / data.noise.scale**2).sum(-1)
    return data.rough()[0], data.statistics()[1]


def replicate(data: Any, priors: MixtureBlock, draws: int, random: Random) -> Any:
    """Raw estimates of shape (draws, rows, components), for `scalar_rows` and their priors."""
    count, size = data.batch_shape[0], len(priors.weights)
    times = random.multinomial(draws, np.broadcast_to(priors.weights.T, (count, size)))
    chosen = np.repeat(np.tile(np.arange(size), count), times.ravel()).reshape(count, draws).T
    values, first = np.empty((draws, *data.batch_shape)), 0
    for part in priors.parts:
        own = (chosen >= first) & (chosen < (last := first + part.batch_shape[0]))
        cells = (chosen[own] - first) * count + np.nonzero(own)[1]
        flat = flatten(part, (last - first, count))
        flat = flat._marginals() if part.event_shape else map_numbers(lambda x, _: x[:, None], flat)
        drawn = take(flat, cells)
        values[own], first = _draw(drawn, (len(cells), values.shape[-1]), random), last
    return _measure(data, values, random)


def _draw(prior: Any, shape: tuple[int, ...], random: Random) -> Any:
    def unit_gamma(numerator: Any) -> Any:
        """With mean 1 and the shape numerator / dispersion."""
        size = np.fmax(np.fmin(numerator / prior.dispersion, _LARGEST), 1 / _LARGEST)
        return np.maximum(random.standard_gamma(size, shape), np.finfo(float).tiny) / size

    match prior:
        case dist.PointMass():
            return prior.loc
        case dist.Gamma():
            return prior.centre * unit_gamma(prior.centre)
        case dist.InverseGamma():
            return prior.centre / unit_gamma(1)
        case dist.BetaPrime():
            return prior.centre * unit_gamma(prior.centre) / unit_gamma(1)
        case dist.Beta():
            total = np.fmin(1 / prior.dispersion, _LARGEST)
            shares = np.maximum([prior.centre, 1 - prior.centre], _LARGEST**-2)
            return random.beta(shares[0] * total, shares[1] * total, shape)
    if type(prior) in _STANDARD:
        return prior.loc + prior.scale * _STANDARD[type(prior)](random, prior, shape)
    return flatten(prior, shape).sample(int(random.integers(2**31))).reshape(shape)


def _measure(data: Any, values: Any, random: Random) -> Any:
    if isinstance(data, likelihoods.Location):
        noise = _draw(data.noise, (len(values), *data.y.shape), random)
        return values + raw_estimates(data.replace(y=noise + 0 * data.y))[0]
    if isinstance(data, likelihoods.Normal):
        return values + data.se * random.standard_normal(values.shape)
    weight = data.statistics()[1]
    match data:
        case likelihoods.Binomial():
            return random.binomial(weight.astype(int), values) / weight
        case likelihoods.Poisson():
            return random.poisson(np.fmin(values * weight, _LARGEST)) / weight
    totals = values * random.standard_gamma(weight, values.shape)
    is_count = isinstance(data, likelihoods.NegativeBinomial)
    return (random.poisson(np.fmin(totals, _LARGEST)) if is_count else totals) / weight
