"""A two-stage prior whose mean is linear in normal coefficients at each node."""

from typing import Any, Self

import jax

from jaxbayes.core import xp
from jaxbayes.core.records import events, map_numbers, static
from jaxbayes.core.rules import Rule, finite
from jaxbayes.core.summaries import uses_xp
from jaxbayes.distributions import Distribution, Gamma
from jaxbayes.distributions.centred import Hyper
from jaxbayes.distributions.mixture_block import MixtureBlock
from jaxbayes.families.likelihood import ExponentialLikelihood
from jaxbayes.inference.bayes.predictive import Predictive, WidenedPredictive
from jaxbayes.numerics.covariance import square_root
from jaxbayes.numerics.elementary import ratio, safe_sqrt
from jaxbayes.numerics.linear import matmul, matvec
from jaxbayes.numerics.support import REAL, Support


def hyper_on_line(form: Any, predictor: jax.Array, squared_spread: jax.Array) -> Hyper:
    """The prior whose mean has this value, log or logit. A gamma's spread is relative to its mean."""
    centre = form.support.from_line(predictor)
    return Hyper(centre, squared_spread * centre if form is Gamma else squared_spread)


@uses_xp
class LinePredictive(WidenedPredictive):
    """At each node, a conjugate prior whose mean has a value, log or logit that is itself normal.

    That uncertainty widens the node's prior or posterior. This is exact for normal data, and right
    in the mean and variance to first order for counts.
    """

    design: jax.Array = events(1)
    coefficients: jax.Array = events(2)
    covariances: jax.Array = events(3)
    squared_spreads: jax.Array = events(1)
    model: Any = static()
    """The class of the likelihood."""

    @property
    def size(self) -> int:
        return self.weights.shape[-1]

    @property
    def is_sharp(self) -> bool:
        return self.size == 2 and not self.model.form.extra_weight

    @property
    def support(self) -> Support:
        return self.model.form.support

    @property
    def coefficient_count(self) -> int:
        return self.coefficients.shape[-1]

    def with_known_coefficients(self) -> Self:
        return self.replace(covariances=xp.zeros_like(self.covariances))

    def given(self, widened: Any, known: Any, normals: jax.Array) -> Distribution:
        """Each mean moves on the scale of the link, by as much as gives the `widened` variance."""
        shifts = self._dot(matvec(square_root(self.covariances), normals))
        scores = ratio(shifts, safe_sqrt(self._errors()), 0)
        centre, dispersion = widened.hyper.centre, known.hyper.dispersion
        linear, quadratic, wide = (
            self.model.family.variance_coefficients[1],
            self._quadratic,
            widened.hyper.dispersion,
        )
        added = self._unit_variance(centre) * (wide - dispersion) / (1 - quadratic * wide)
        error = ratio(xp.maximum(added, 0), self._slope(centre) ** 2, 0)
        error = error if self.support == REAL else xp.log1p(error)
        if self.model.form.extra_weight:  # a beta prime is a gamma near 0, and an inverse gamma far out
            linear = linear / (1 + centre)
        offsets = safe_sqrt(error) * scores - (linear + 2 * quadratic * centre) * error / 2
        return known.from_hyper(Hyper(self.support.move(centre, offsets), dispersion))

    def rules(self) -> list[Rule]:
        return [finite("weights", self.weights), finite("design", self.design)]

    def for_rows(self, design: jax.Array) -> LinePredictive:
        """The same nodes, with this design in place of the one that they had."""
        nodes = map_numbers(lambda x, ndim: x.reshape(x.shape[x.ndim - ndim :]), self.replace(design=None))
        return nodes.replace(design=design)

    def predictors(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """For each node and flat row, the linear predictor's mean and variance, and the squared spread."""
        return self._dot(self.coefficients), self._errors(), self._squared_spreads()

    def at_modes(self) -> MixtureBlock:
        """The nodes' priors, with the coefficients taken as known."""
        return self._blend(self._modes())

    def updated(self, data: ExponentialLikelihood | None) -> MixtureBlock:
        """The nodes' priors or posteriors, with the variance that the predictor's error adds."""
        hyper = prior = self._modes()
        slope = self._slope(prior.centre)
        if data is not None:
            hyper = data.update(prior)
            exact = (hyper.dispersion == 0) & (prior.dispersion > 0)  # where Z may round to less than 1
            shrinkage = xp.where(exact, 0, 1 - data.credibility(prior))
            if self.model.form.extra_weight:  # whose Z is that of the mean, and not of the centre
                shrinkage = ratio(hyper.dispersion, prior.dispersion, 1)
            # A gamma's dispersion moves with its mean.
            slope = (hyper.centre if self.model.form is Gamma else slope) * shrinkage
        added = ratio(slope**2 * self._errors(), self._unit_variance(hyper.centre), 0)
        dispersion = hyper.dispersion + added * (1 - self._quadratic * hyper.dispersion)
        return self._blend(Hyper(hyper.centre, dispersion))

    def matching(self, mean: jax.Array, variance: jax.Array) -> Distribution:
        """The conjugate prior with this mean and variance."""
        quadratic = self.model.family.variance_coefficients[2]
        return self.model.form.from_hyper(
            Hyper(mean, ratio(variance, self._unit_variance(mean) + quadratic * variance, 0))
        )

    def _take(self, index: jax.Array) -> Self:
        return Predictive._take(self.replace(design=None), index).replace(design=self.design)

    def _unit_variance(self, mean: jax.Array) -> jax.Array:
        return self.model.unchecked().unit_variance(mean)

    def _slope(self, centre: jax.Array) -> jax.Array:
        """Of the centre in the predictor. A canonical link has V(m), and the others are logs."""
        return centre if self.model.form.extra_weight else self._unit_variance(centre)

    @property
    def _quadratic(self) -> float:
        """V″ / 2. An inverse gamma may have no variance, so its first-order one is widened."""
        return min(self.model.family.variance_coefficients[2], 0)

    def _squared_spreads(self) -> jax.Array:
        return self.squared_spreads.T

    def _design(self) -> jax.Array:
        return xp.where(xp.isfinite(self.design), self.design, 0)

    def _modes(self) -> Hyper:
        return hyper_on_line(self.model.form, self._dot(self.coefficients), self._squared_spreads())

    def _dot(self, vectors: jax.Array) -> jax.Array:
        """Flat rows' designs times a vector for each node, of shape (nodes, rows)."""
        design = self._design()
        if len(vectors) == 1 and design.shape[1] > 1:
            return matmul(vectors[0], design.T)
        return matvec(vectors, design).T

    def _errors(self) -> jax.Array:
        """The variances of the predictors."""
        design = self._design()
        if len(self.covariances) == 1 and design.shape[1] > 1:
            return xp.sum(matmul(design, self.covariances[0]) * design, axis=-1)
        return self._dot(matvec(self.covariances, design[:, None]))

    def _blend(self, hyper: Hyper) -> MixtureBlock:
        return MixtureBlock(self.weights.T, (self.model.form.from_hyper(hyper),))


@uses_xp
class SpreadLinePredictive(LinePredictive):
    """At each node, the log of the squared spread is linear in the design too."""

    spread_coefficients: jax.Array = events(2)

    def _squared_spreads(self) -> jax.Array:
        return self.squared_spreads.T * xp.exp(xp.clip(self._dot(self.spread_coefficients), -40, 40))
