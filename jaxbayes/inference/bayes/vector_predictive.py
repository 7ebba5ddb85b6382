"""The priors that a two-stage fit gives a vector: one conjugate prior for each spread."""

from typing import Any, Self

import jax

from jaxbayes import likelihoods
from jaxbayes.core import xp
from jaxbayes.core.records import events, map_numbers
from jaxbayes.core.rules import Rule, finite
from jaxbayes.core.summaries import uses_xp
from jaxbayes.distributions import Beta, Dirichlet, Distribution, MultivariateNormal, Normal
from jaxbayes.distributions.centred import Hyper
from jaxbayes.distributions.mixture_block import MixtureBlock
from jaxbayes.inference.bayes.compound_beta import CompoundBeta
from jaxbayes.inference.bayes.predictive import WidenedPredictive
from jaxbayes.numerics import covariance as cov
from jaxbayes.numerics.elementary import ratio, safe_sqrt, softmax
from jaxbayes.numerics.linear import diagonal, matvec
from jaxbayes.numerics.support import UNIT, Support


class VectorPredictive(WidenedPredictive):
    """At each node, a conjugate prior whose mean is uncertain."""

    means: jax.Array = events(2)
    mean_errors: jax.Array

    @property
    def size(self) -> int:
        return self.weights.shape[-1]

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self.means.shape[-1:]

    @property
    def coefficient_count(self) -> int:
        return self.means.shape[-1]

    @property
    def mean_variances(self) -> jax.Array:
        """The variance of each component of the `means`."""
        raise NotImplementedError

    def with_known_coefficients(self) -> Self:
        return self.replace(mean_errors=xp.zeros_like(self.mean_errors))

    def rules(self) -> list[Rule]:
        return [finite("weights", self.weights)]

    @property
    def _nodes(self) -> Self:
        """For flat rows, the same with the nodes on the first axis."""
        return map_numbers(lambda x, ndim: x.swapaxes(0, 1) if ndim else x, self)


@uses_xp
class DirichletPredictive(VectorPredictive):
    """At each node, a Dirichlet whose mean is itself Dirichlet, with the dispersion `mean_errors`."""

    mean_errors: jax.Array = events(1)
    dispersions: jax.Array = events(1)

    @property
    def support(self) -> Support:
        return UNIT

    @property
    def mean_variances(self) -> jax.Array:
        return Dirichlet.from_hyper(Hyper(self.means, self.mean_errors))._variance()

    def at_modes(self) -> MixtureBlock:
        return self.with_known_coefficients().updated(None)

    def updated(self, data: likelihoods.Multinomial | None) -> MixtureBlock:
        """A share m gains the variance (1 - Z)² m (1 - m) e / (1 + e), where e is the mean's dispersion."""
        nodes = self._nodes
        hyper, added = Hyper(nodes.means, nodes.dispersions), nodes.mean_errors / (1 + nodes.mean_errors)
        if data is not None:
            hyper, added = data.update(hyper), added * (1 - data.credibility(hyper)) ** 2
        widened = Hyper(hyper.centre, (hyper.dispersion + added) / (1 - added))
        return MixtureBlock(nodes.weights, (Dirichlet.from_hyper(widened),))

    def marginals_of(self, blend: MixtureBlock, data: likelihoods.Multinomial | None) -> MixtureBlock:
        errors = self._nodes._relative_errors
        if data is not None:
            errors = errors * _is_zero(data)[None]
        return blend._replace(parts=(CompoundBeta.of(blend.parts[0]._marginals(), errors),))

    def with_tail(self, matching: Any, data: likelihoods.Multinomial) -> Distribution:
        errors = (self.weights[..., None] * self._relative_errors).sum(axis=-2)
        return CompoundBeta.of(matching, errors * _is_zero(data))

    @property
    def _relative_errors(self) -> jax.Array:
        """The variance of each of the `means` over its square."""
        return ratio(1 - self.means, self.means, 0) * (self.mean_errors / (1 + self.mean_errors))[..., None]

    def matching(self, mean: jax.Array, variance: jax.Array) -> Distribution:
        return Beta.from_hyper(Hyper(mean, ratio(variance, mean * (1 - mean) - variance, 0)))

    def given(self, widened: Any, known: Any, normals: jax.Array) -> Distribution:
        """Each share moves by a log-normal factor, which gives it about the `widened` variance."""
        added = xp.maximum(widened.dispersion - known.dispersion, 0) / (1 + widened.dispersion)
        error = xp.log1p(added[..., None] / known.centre)
        logs = xp.log(known.centre) + safe_sqrt(error) * normals.swapaxes(0, 1) - error / 2
        return known.replace(centre=softmax(logs))


def _is_zero(data: likelihoods.Multinomial) -> jax.Array:
    """1 for a cell without a count, falling to 0 at one count."""
    return xp.where(data.usable[..., None], xp.maximum(1 - data.counts, 0), 1)


@uses_xp
class NormalPredictive(VectorPredictive):
    """At each node, a normal vector whose mean is itself normal, with the covariance `mean_errors`."""

    mean_errors: jax.Array = events(3)
    covariances: jax.Array = events(3)
    shape_errors: jax.Array = events(3)
    """What the covariance's uncertain shape adds to those, per unit of a row's distance from the mean."""
    distances: jax.Array = events(1)
    """That of an average row. A row's is uᵀ Σ u, where u = (Σ + V)⁻¹ (y - mean)."""

    @property
    def compiles_whole(self) -> bool:
        return True  # many rows get one of two numbers of nodes

    @property
    def mean_variances(self) -> jax.Array:
        return diagonal(self.mean_errors)

    def at_modes(self) -> MixtureBlock:
        nodes = self._nodes
        return nodes._blend(nodes.means, nodes.covariances)

    def updated(self, data: likelihoods.MultivariateNormal | None) -> MixtureBlock:
        """The covariance gains (I - Z) C (I - Z)ᵀ, where C is the row's sum of the two errors."""
        nodes = self._nodes
        if data is None:
            errors = nodes.mean_errors + nodes.distances[..., None, None] * nodes.shape_errors
            return nodes._blend(nodes.means, nodes.covariances + errors)
        update = data.only(data.usable).update(nodes.means, nodes.covariances)
        distances = ((update.mean - nodes.means) * matvec(update.precision, update.residual)).sum(axis=-1)
        distances = xp.where(data.absent, nodes.distances, distances)
        errors = nodes.mean_errors + distances[..., None, None] * nodes.shape_errors
        added = cov.sandwich(cov.identity_like(errors) - update.gain, errors)
        return nodes._blend(update.mean, update.covariance + added)

    def matching(self, mean: jax.Array, variance: jax.Array) -> Distribution:
        return Normal.unchecked(loc=mean, scale=safe_sqrt(variance))

    def given(self, widened: Any, known: Any, normals: jax.Array) -> Distribution:
        """Each mean moves by as much as gives the `widened` covariance."""
        shifts = matvec(cov.square_root(widened.covariance - known.covariance), normals.swapaxes(0, 1))
        return known.replace(loc=known.loc + shifts)

    def _blend(self, loc: jax.Array, covariance: jax.Array) -> MixtureBlock:
        return MixtureBlock(self.weights, (MultivariateNormal.unchecked(loc=loc, covariance=covariance),))
