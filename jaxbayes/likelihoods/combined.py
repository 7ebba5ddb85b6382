"""Vectors that are a linear map of independent components, each from a scalar family (F4.7)."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import numpy as np

from jaxbayes import families as builtin
from jaxbayes.core import xp
from jaxbayes.core.precision import ArrayLike, as_array, epsilon, uncompiled
from jaxbayes.core.records import events, is_traced, map_numbers
from jaxbayes.core.rules import InvalidValueError, Rule, amount, enforce, measurement
from jaxbayes.core.status import Status, flag
from jaxbayes.distributions import Distribution
from jaxbayes.distributions.centred import Hyper
from jaxbayes.distributions.enriched import Enriched, mixing_rules, one_each, require_mixing, similar
from jaxbayes.families import ExponentialFamily
from jaxbayes.families.likelihood import ExponentialLikelihood
from jaxbayes.likelihoods.binomial import Binomial
from jaxbayes.likelihoods.gamma import Gamma
from jaxbayes.likelihoods.negative_binomial import NegativeBinomial
from jaxbayes.likelihoods.normal import Normal
from jaxbayes.likelihoods.poisson import Poisson
from jaxbayes.likelihoods.updating import SelfUpdating
from jaxbayes.numerics.elementary import ratio, safe_sqrt
from jaxbayes.numerics.linear import matvec


@uncompiled
def _normal_average(total: jax.Array, n: jax.Array) -> tuple[jax.Array, jax.Array]:
    return ratio(total, n, np.nan), safe_sqrt(ratio(1, n, 1))


_CLOSED_FORMS: dict[ExponentialFamily, Callable[[Any, Any], ExponentialLikelihood]] = {
    builtin.normal: lambda total, n: Normal(*_normal_average(total, n)),
    builtin.poisson: Poisson,
    builtin.binomial: Binomial,
    builtin.gamma: Gamma,
    builtin.negative_binomial: NegativeBinomial,
}


class Combined(SelfUpdating):
    """The `total` of `weight` vectors `matrix @ w`, where w has independent components.

    The parameter is the mean of one vector, and its conjugate prior is an `Enriched` with the same
    matrix. Densities are those of the components, so they leave out the matrix's determinant.

    Args:
        matrix: an invertible one.
        families: one scalar family for all components, or one for each.
        total: with the components on the last axis.
        weight: how many vectors it sums.

    Example:
        >>> data = likelihoods.Combined([[1, 1], [0, 1]], families.poisson, total=[8, 3])
        >>> prior = dist.Enriched([[1, 1], [0, 1]], [dist.Gamma(1, 1), dist.Gamma(1, 1)])
        >>> jb.posterior(data, prior).mean
        array([5., 2.])
    """

    matrix: jax.Array = events(2)
    components: tuple[ExponentialLikelihood, ...]

    documented = "components matrix"

    def __init__(
        self,
        matrix: ArrayLike,
        families: ExponentialFamily | Sequence[ExponentialFamily],
        total: ArrayLike,
        weight: ArrayLike = 1.0,
    ) -> None:
        total, weight = as_array(total), as_array(weight)
        size = sum(np.shape(total)[-1:])
        require_mixing(matrix, size)
        chosen = one_each(families, size)
        if not all(isinstance(family, ExponentialFamily) and not family.event_ndim for family in chosen):
            raise TypeError("each family must be a scalar ExponentialFamily, such as families.poisson")
        enforce(*mixing_rules(as_array(matrix)), measurement("total", total), amount("weight", weight))
        unmixed, components = _unmixed(matrix, total), []
        for i, family in enumerate(chosen):
            try:
                components.append(_CLOSED_FORMS.get(family, family.observe)(unmixed[..., i], weight))
            except InvalidValueError as error:
                raise ValueError(f"component {i} of matrix⁻¹ total is impossible: {error}") from None
        vars(self).update(components=tuple(components))
        self._store(matrix=matrix)

    @property
    def event_shape(self) -> tuple[int, ...]:
        return (len(self.components),)

    def rules(self) -> list[Rule]:
        return mixing_rules(self.matrix)

    @property
    def invalid(self) -> jax.Array:
        return functools.reduce(operator.or_, (part.invalid for part in self.components), super().invalid)

    @property
    def absent(self) -> jax.Array:
        return functools.reduce(operator.and_, (part.absent for part in self.components))

    def only(self, keep: jax.Array) -> Self:
        return self.replace(components=map_numbers(lambda x, _: xp.where(keep, x, np.nan), self.components))

    def conjugate(self, prior: Distribution) -> Distribution | None:
        if not isinstance(prior, Enriched) or prior.event_shape != self.event_shape:
            return None
        components = [
            part.conjugate(own) for part, own in zip(self.components, prior.components, strict=True)
        ]
        if None in components:
            return None
        differs = (prior.matrix != self.matrix).any(axis=(-2, -1), keepdims=True)
        if not is_traced(differs) and differs.any():
            raise ValueError("an Enriched prior is conjugate only to data with the same matrix")
        return prior.replace(matrix=xp.where(differs, np.nan, prior.matrix), components=tuple(components))

    def update(self, prior: Enriched) -> Enriched:
        return prior.replace(
            components=tuple(part.form.from_hyper(part.update(h)) for part, h in self._pairs(prior))
        )

    def log_marginal(self, prior: Enriched) -> jax.Array:
        terms = (
            xp.where(part.usable, part.only(part.usable).log_marginal(h), 0) for part, h in self._pairs(prior)
        )
        return functools.reduce(operator.add, terms) + self._log_totals()

    def credibility(self, prior: Enriched) -> jax.Array:
        shares = xp.broadcast_arrays(*(part.credibility(hyper) for part, hyper in self._pairs(prior)))
        return similar(self.matrix, xp.stack(shares, axis=-1))

    def posterior_status(self, prior: Enriched) -> jax.Array:
        point = functools.reduce(operator.and_, (hyper.dispersion == 0 for _, hyper in self._pairs(prior)))
        flags = (part.posterior_status(hyper) for part, hyper in self._pairs(prior))
        return functools.reduce(operator.or_, flags, flag(point, Status.BOUNDARY))

    def _pairs(self, prior: Any) -> list[tuple[ExponentialLikelihood, Hyper]]:
        return [(part, own.hyper) for part, own in zip(self.components, prior.components, strict=True)]

    def _log_totals(self) -> jax.Array | float:
        """What turns the density of each normal average into that of its total."""
        return sum(
            xp.log(part.only(part.usable).se ** 2) for part in self.components if isinstance(part, Normal)
        )

    def _log_prob(self, parameter: jax.Array) -> jax.Array:
        unmixed = matvec(xp.inv(self.matrix), parameter)
        terms = (part.log_prob(unmixed[..., i]) for i, part in enumerate(self.components))
        return functools.reduce(operator.add, terms) + self._log_totals()


@uncompiled
def _unmixed(matrix: Any, total: jax.Array) -> jax.Array:
    """matrix⁻¹ total, rounded where only rounding error keeps it from being whole. A count of 0 stays 0."""
    missing, unmix = xp.isnan(total), xp.inv(matrix)
    total = xp.where(missing, 0, total)
    unmixed = matvec(unmix, total)
    error = 8 * epsilon(total) * matvec(abs(unmix), matvec(abs(matrix), abs(unmixed)))
    gap = xp.round(unmixed) - unmixed
    unmixed = unmixed + xp.stop_gradient(xp.where(abs(gap) <= error, gap, 0))
    return xp.where(missing.any(axis=-1, keepdims=True), np.nan, unmixed)
