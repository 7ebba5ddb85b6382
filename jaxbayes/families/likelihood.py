"""Data with their sampling model: what any likelihood offers, and what a conjugate one adds."""

import math
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.layout import per_event
from jaxbayes.core.precision import ArrayLike
from jaxbayes.core.records import map_numbers
from jaxbayes.core.rows import Rows
from jaxbayes.core.rules import Checked
from jaxbayes.core.status import Status, flag
from jaxbayes.core.summaries import row_method
from jaxbayes.distributions.base import Distribution
from jaxbayes.distributions.centred import Hyper, to_mean
from jaxbayes.distributions.conjugate import Conjugate, ConjugateForm
from jaxbayes.families.normalizer import LogNormalizer
from jaxbayes.numerics.quadrature.factors import Peak, landmark_on_line, tame
from jaxbayes.numerics.quadrature.integrand import Factor, lay_out
from jaxbayes.numerics.support import REAL, Support


class Likelihood(Checked):
    """One row of data per group. NaN marks a row that carries no information.

    Example:
        >>> data = likelihoods.Poisson([0, np.nan])
        >>> data.batch_shape, data.log_prob(2)
        ((2,), array([-2.,  0.]))
    """

    documented = "batch_shape event_shape log_prob support"

    @property
    def event_shape(self) -> tuple[int, ...]:
        """The shape of one group's parameter."""
        return ()

    @property
    def support(self) -> Support:
        """Where the reported parameter lies."""
        raise NotImplementedError

    @property
    def absent(self) -> jax.Array:
        """Which rows carry no information."""
        raise NotImplementedError

    @property
    def usable(self) -> jax.Array:
        """Which rows update a prior. It is cached for host rows, as every summary asks several times."""
        if (found := vars(self).get("_usable")) is None:
            found = ~self.absent & ~self.invalid
        if isinstance(found, np.ndarray):
            vars(self)["_usable"] = found
        return found

    @property
    def fittable(self) -> jax.Array:
        """Which rows take part in a fit."""
        return self.usable

    def row_status(self) -> jax.Array:
        """Each row's status flags that depend on the data alone."""
        return flag(self.absent, Status.NO_DATA) | flag(self.usable & ~self.fittable, Status.LEFT_OUT)

    def only(self, keep: jax.Array) -> Self:
        """The same data with harmless values in the other rows, which keeps gradients finite."""
        if isinstance(keep, np.ndarray) and keep.all():
            return self
        return map_numbers(lambda x, event_ndim: xp.where(per_event(keep, event_ndim), x, 1), self)

    def blanked(self, rows: jax.Array) -> Self:
        """The same data, with no observation in these rows."""
        (observed, *others), structure = jax.tree.flatten(self)
        observed = xp.where(per_event(rows, observed.ndim - rows.ndim), np.nan, observed)
        return jax.tree.unflatten(structure, [observed, *others])

    @row_method
    def log_prob(self, parameter: ArrayLike) -> jax.Array:
        """The log likelihood of each row at the reported parameter, with all constants."""
        values = self.only(self.usable)._log_prob(xp.asarray(parameter))
        return xp.where(self.invalid, np.nan, xp.where(self.absent, 0, values))

    def rough(self) -> tuple[jax.Array, jax.Array]:
        """Each usable row's own estimate and its standard error, which is infinite if there is none."""
        zeros = xp.zeros_like(jax.tree.leaves(self)[0], shape=self.batch_shape + self.event_shape)
        return zeros, zeros + np.inf

    def conjugate(self, prior: Distribution) -> Distribution | None:
        """The prior, ready for a closed-form update, or None if it is not conjugate."""
        return None

    def reduced(self) -> Likelihood:
        """The same likelihood from a sufficient statistic, if there is a shorter one."""
        return self

    def with_noise_scale(self, scale: jax.Array | None) -> Likelihood:
        """The same data under a fitted noise scale, if they have one to replace."""
        return self

    def with_noise_times(self, factor: jax.Array) -> Likelihood:
        """The same with a multiple of a fitted noise scale. The factor broadcasts against the rows."""
        return self

    def with_noise_correlation(self, correlation: jax.Array | None) -> Self:
        """The same data under a fitted correlation of their errors, if they have one to replace."""
        return self

    def with_noise_floor(self, variance: jax.Array | None) -> Self:
        """The same data with this variance where they have none, so that those rows take part in a fit."""
        return self

    def factor(self, support: Support) -> Factor:
        """Flat rows as a function of the log or logit of a parameter on `support`, for quadrature."""
        raise NotImplementedError

    @property
    def log_constant(self) -> jax.Array | float:
        """The part of the log likelihood that `factor` leaves out."""
        return 0.0

    def _log_prob(self, parameter: jax.Array) -> jax.Array:
        raise NotImplementedError


class Chart(NamedTuple):
    """The origin of a fit's centre and the unit of its dispersion, which make the fit unit-free."""

    origin: jax.Array
    unit: jax.Array


class ExponentialLikelihood(Likelihood):
    """Rows that each hold the `total` of `weight` observations from an exponential family.

    A subclass names its family and its prior, and states the log marginal. The posterior's mean
    and variance follow from the family.
    """

    approximate: ClassVar[bool] = False
    """Whether results come from quadrature, and so may miss their tolerance."""

    @property
    def family(self) -> LogNormalizer:
        """The family of one observation, or of one component of a vector of counts."""
        raise NotImplementedError

    @property
    def form(self) -> ConjugateForm:
        """The conjugate priors."""
        raise NotImplementedError

    def statistics(self) -> tuple[jax.Array, jax.Array]:
        """Each row's total and weight."""
        raise NotImplementedError

    def log_marginal(self, hyper: Hyper) -> jax.Array:
        """The log density of each usable row under a conjugate prior."""
        raise NotImplementedError

    @property
    def support(self) -> Support:
        return self.form.support

    @property
    def absent(self) -> jax.Array:
        total, weight = self.statistics()
        missing = xp.isnan(total).any(axis=tuple(range(-len(self.event_shape), 0)))
        return missing | ~(weight > 0)

    def rough(self) -> tuple[jax.Array, jax.Array]:
        if self.event_shape:
            return super().rough()
        total, weight = self.statistics()
        return total / weight, self.standard_error(total / weight, weight)

    def conjugate(self, prior: Distribution) -> Distribution | None:
        if isinstance(prior, Conjugate) and prior.family is None:
            return Conjugate(prior.mean, prior.dispersion, self.form)
        return prior if getattr(prior, "family", type(prior)) == self.form else None

    def factor(self, support: Support) -> Factor:
        data = self.only(self.usable)
        raw, width = xp.stop_gradient(data).rough()
        centre, width = landmark_on_line(raw, xp.where(self.usable, width, np.inf), support)
        rows, top, centre, width = lay_out((data, support.to_line(raw), centre, width))
        return Peak(rows, top, centre, width, _log_height, support)

    def update(self, hyper: Hyper) -> Hyper:
        """The posterior's centre and dispersion (F4.6)."""
        total, weight = self._usable_statistics()
        damping = 1 / (1 + hyper.dispersion * weight)
        centre = (hyper.centre + self.per_event(hyper.dispersion) * total) * self.per_event(damping)
        if self.support.high < math.inf:  # rounding can take the centre past it
            centre = xp.where(centre > self.support.high, self.support.high, centre)
        return Hyper(centre, hyper.dispersion * damping)

    def credibility(self, hyper: Hyper) -> jax.Array:
        """The weight Z that the posterior mean gives to the data (F2.9)."""
        _, weight = self._usable_statistics()
        dispersion = to_mean(hyper, self.form.extra_weight).dispersion
        odds = xp.where(weight > 0, dispersion * weight, 0)
        return xp.where(odds == np.inf, 1, odds / (1 + odds))  # a prior without a mean has no weight

    def posterior_mean(self, hyper: Hyper) -> jax.Array:
        """E[m | data]."""
        return self.form.from_hyper(self.update(hyper))._mean()

    def posterior_variance(self, hyper: Hyper) -> jax.Array:
        """Var[m | data] = V(mₙ) / (nₙ - V″ / 2), which holds where the variance V is quadratic."""
        constant, linear, quadratic = self.family.variance_coefficients
        (centre, dispersion), (total, weight) = hyper, self._usable_statistics()
        prior_weight = 1 - self.form.extra_weight * dispersion  # n₀ and nₙ, both times the dispersion
        weights = prior_weight + dispersion * weight
        finite = weights > quadratic * dispersion
        weights = xp.where(finite, weights, 1 + quadratic * dispersion)
        mean = (centre + dispersion * total) / weights
        # V(m) = constant + m (linear + quadratic m). The bracket is updated like the mean, which
        # keeps its digits when it is small, as 1 - p is for a probability near one.
        bracket = (
            linear * prior_weight + quadratic * centre + dispersion * (linear * weight + quadratic * total)
        )
        variance = (constant + mean * (bracket / weights)) * (dispersion / (weights - quadratic * dispersion))
        return xp.where(finite, variance, np.inf)

    def posterior_status(self, hyper: Hyper) -> jax.Array:
        """Each row's status flags that depend on its posterior."""
        finite = xp.isfinite(self.posterior_variance(hyper))
        return flag(~finite.all(axis=tuple(range(-len(self.event_shape), 0))), Status.NO_MOMENT)

    def unit_variance(self, mean: jax.Array) -> jax.Array:
        """V(m): the variance of one observation whose mean is m."""
        constant, linear, quadratic = self.family.variance_coefficients
        return constant + mean * (linear + quadratic * mean)

    def standard_error(self, mean: jax.Array, weight: jax.Array) -> jax.Array:
        """That of an average of this weight. A count of zero has no variance, so it gets an error of ½."""
        variance = self.unit_variance(mean)
        return xp.sqrt(xp.where(variance > 0, variance, 0.25 / weight) / weight)

    def unit_variance_and_slope(self, mean: jax.Array) -> tuple[jax.Array, jax.Array]:
        """V(m) and V′(m)."""
        _, linear, quadratic = self.family.variance_coefficients
        return self.unit_variance(mean), linear + 2 * quadratic * mean

    def per_event(self, values: jax.Array) -> jax.Array:
        """One value per row, shaped to broadcast against the totals."""
        return per_event(values, len(self.event_shape))

    # What `fit` asks of a likelihood. It measures the centre by an offset from the chart's
    # origin, and the dispersion in the chart's unit.

    short_terms: ClassVar[bool] = False
    """Whether `fit_terms` takes so few operations that its sums are quickest in one compiled loop."""
    centre_step: ClassVar[float] = 2.0
    """The longest sensible step in the offset."""

    @property
    def separable(self) -> bool:
        """Whether each column of `fit_terms` depends on its own component of the offset alone."""
        return True

    @property
    def informs_dispersion(self) -> jax.Array:
        """Which rows have a marginal density that depends on the dispersion."""
        return xp.ones_like(self.statistics()[1], bool)

    def centre_at(self, chart: Chart, offset: jax.Array) -> jax.Array:
        """The centre at an offset."""
        return self.support.move(chart.origin, offset)

    def hyper_at(self, chart: Chart, offset: jax.Array, dispersion: jax.Array) -> Hyper:
        """The prior at an offset and a dispersion."""
        return Hyper(self.centre_at(chart, offset), chart.unit * dispersion)

    def fit_terms(self, chart: Chart, offset: jax.Array, dispersion: jax.Array) -> jax.Array:
        """Terms that add up to the log marginal, or differ from it by a constant."""
        return self.log_marginal(self.hyper_at(chart, offset, dispersion))

    def condense(self, counts: Any) -> list[Rows]:
        """For host rows, smaller sets of rows whose `fit_terms` have the same sum, if there are any."""
        return []

    def _usable_statistics(self) -> tuple[jax.Array, jax.Array]:
        if isinstance(usable := self.usable, np.ndarray) and usable.all():
            return self.statistics()
        total, weight = self.only(usable).statistics()
        return xp.where(self.per_event(usable), total, 0), xp.where(usable, weight, 0)

    def _log_prob(self, parameter: jax.Array) -> jax.Array:
        return self.log_marginal(Hyper(parameter, xp.zeros((), parameter.dtype)))


def _log_height(data: Likelihood, point: jax.Array, support: Support) -> jax.Array:
    return data._log_prob(support.from_line(point if support == REAL else tame(point)))
