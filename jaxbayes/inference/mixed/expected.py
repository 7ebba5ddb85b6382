"""A prediction on the response's scale, from the cumulants of a linear predictor."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from jaxbayes import distributions
from jaxbayes.core.precision import ArrayLike, public
from jaxbayes.core.records import describe
from jaxbayes.inference.mixed.responses import Outcomes, Response
from jaxbayes.inference.mixed.sites import normal_rule
from jaxbayes.numerics.elementary import ratio

_LONGEST_SPACING = 0.9  # of the nodes, on the link's scale
_MOST_SKEWNESS, _HALF_MEAN = 0.95, (2 / np.pi) ** 0.5
_STANDARD = distributions.Normal.unchecked(loc=np.float64(0), scale=np.float64(1))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Expected:
    """Each row's probability, rate or average amount."""

    response: Response
    loc: np.ndarray
    """The linear predictor's mean."""
    own_variance: np.ndarray
    """The linear predictor's variance, given the coefficients."""
    variance: np.ndarray
    """Its variance with the error of the coefficients."""
    third_cumulant: Any

    @functools.cached_property
    def mean(self) -> np.ndarray:
        """The posterior mean.

        The coefficients are held at their mode. Under a flat prior that is where the mean of a log or logit
        link lies, and averaging over their normal approximation would overshoot it.
        """
        if self.response.has_log_link:
            return np.exp(self.loc + self._cumulant_function(self.own_variance, 1))
        return self._moments(self.own_variance)[0]

    @property
    def sd(self) -> np.ndarray:
        """The posterior sd, with the error of the coefficients."""
        if not self.response.has_log_link:
            return np.sqrt(self._moments(self.variance)[1])
        with np.errstate(over="ignore"):
            first, second = (self._cumulant_function(self.variance, x) for x in (1, 2))
            return self.mean * np.sqrt(np.maximum(np.expm1(second - 2 * first), 0))

    @property
    def linear_predictor(self) -> distributions.Normal:
        """The normal distribution of η, on the link's scale."""
        return distributions.Normal.unchecked(loc=self.loc, scale=np.sqrt(self.variance))

    def interval(self, level: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
        """The interval with equal tails, for a normal linear predictor."""
        lower, upper = map(public(self.response.mean), self.linear_predictor.interval(level))
        return lower, upper

    def cdf(self, value: ArrayLike) -> jax.Array:
        """The probability of being at most this value."""
        value, (low, high) = np.asarray(value, float), self.response.means
        is_inside = (value > low) & (value < high)
        eta = public(self.response.link)(np.where(is_inside, value, self.response.means.middle))
        eta = np.select([is_inside, value <= low, value >= high], [eta, -np.inf, np.inf], np.nan)
        return self.linear_predictor.cdf(eta)

    def balance(self, rows: Outcomes) -> float:
        """The shift of the linear predictor at which the rows' expected total is the observed one."""
        is_used = rows.is_used > 0
        total, exposure = rows.total[is_used], rows.exposure[is_used]
        low, high = self.response.means
        if not low < (observed := total.sum() / exposure.sum()) < high:
            return 0.0

        def gap(shift: float) -> float:
            mean = exposure @ dataclasses.replace(self, loc=self.loc + shift).mean[is_used] / exposure.sum()
            return float(self.response.link(mean) - self.response.link(observed))

        shifts, gaps = [0.0], [gap(0.0)]
        while abs(gaps[-1]) > 1e-9 and len(gaps) < 10:  # by secants, whose slope is 1 for the log link
            slope = (gaps[-1] - gaps[-2]) / (shifts[-1] - shifts[-2]) if len(gaps) > 1 else 1.0
            shifts.append(shifts[-1] - gaps[-1] / slope)
            gaps.append(gap(shifts[-1]))
        return shifts[-1]

    def __repr__(self) -> str:
        return describe("Expected", {"mean": self.mean, "sd": self.sd})

    def _skew_normal(self, variance: np.ndarray) -> tuple[Any, Any]:
        """ω and ωδ of the skew normal with these cumulants. Its mean is ωδ√(2/π) above its origin."""
        most = _MOST_SKEWNESS * variance * np.sqrt(variance)
        rise = np.cbrt(2 * np.clip(self.third_cumulant, -most, most) / (4 - np.pi))
        return np.sqrt(variance + rise**2), rise / _HALF_MEAN

    def _cumulant_function(self, variance: np.ndarray, power: int) -> np.ndarray:
        """log E exp(power · (η - loc))."""
        scale, lean = (power * x for x in self._skew_normal(variance))
        return scale**2 / 2 - _HALF_MEAN * lean + np.log(2 * _STANDARD.cdf(np.maximum(lean, -37)))

    def _moments(self, variance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        (scale, lean), inverse_link = self._skew_normal(variance), public(self.response.mean)
        slant = ratio(lean, np.sqrt(scale**2 - lean**2), 0)
        density = np.nanmax(np.maximum(scale, np.hypot(1, slant) / 1.5), initial=0) / _LONGEST_SPACING
        count = int(np.clip(9 * density * min(density, 2), 12, 200))
        centre, origin = inverse_link(self.loc), self.loc - _HALF_MEAN * lean
        first, second = np.zeros((2, *np.shape(centre)))
        for node, logs in zip(*normal_rule(count), strict=True):
            change = inverse_link(origin + node * scale) - centre
            weighted = 2 * np.exp(logs) * _STANDARD.cdf(slant * node) * change
            first, second = first + weighted, second + weighted * change
        return centre + first, np.maximum(second - first**2, 0)
