"""A prediction on the response's scale, from a normal linear predictor."""

import dataclasses
import functools
from typing import Any

import numpy as np

from jaxbayes import distributions
from jaxbayes.core.precision import public
from jaxbayes.core.records import describe
from jaxbayes.inference.mixed.responses import Outcomes, Response
from jaxbayes.inference.mixed.sites import normal_rule

_LONGEST_SPACING = 0.9  # of the nodes, on the link's scale


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Expected:
    """Each row's probability, rate or average amount."""

    response: Response
    loc: np.ndarray
    own_variance: np.ndarray
    """Of the linear predictor, given the coefficients."""
    variance: np.ndarray

    @functools.cached_property
    def mean(self) -> np.ndarray:
        """The posterior mean.

        The coefficients are held at their mode. Under a flat prior that is where the mean of a log or logit
        link lies, and averaging over their normal approximation would overshoot it.
        """
        if self.response.has_log_link:
            return np.exp(self.loc + self.own_variance / 2)
        return self._moments(self.own_variance)[0]

    @property
    def sd(self) -> np.ndarray:
        """The posterior sd, with the error of the coefficients."""
        if not self.response.has_log_link:
            return np.sqrt(self._moments(self.variance)[1])
        with np.errstate(over="ignore"):
            return self.mean * np.sqrt(np.expm1(self.variance))

    @property
    def linear_predictor(self) -> distributions.Normal:
        """On the link's scale."""
        return distributions.Normal.unchecked(loc=self.loc, scale=np.sqrt(self.variance))

    def interval(self, level: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
        """With equal tails."""
        lower, upper = map(public(self.response.mean), self.linear_predictor.interval(level))
        return lower, upper

    def cdf(self, value: Any) -> Any:
        """The probability of being at most this."""
        low, high = self.response.means
        is_inside = (value > low) & (value < high)
        eta = public(self.response.link)(np.where(is_inside, value, self.response.means.middle))
        return self.linear_predictor.cdf(np.where(is_inside, eta, np.where(value <= low, -np.inf, np.inf)))

    def balance(self, rows: Outcomes) -> float:
        """The shift of the linear predictor at which the rows' expected total is the observed one."""
        is_used = rows.is_used > 0
        loc, variance, total, exposure = (
            x[is_used] for x in (self.loc, self.own_variance, rows.total, rows.exposure)
        )
        low, high = self.response.means
        if not low < (observed := total.sum() / exposure.sum()) < high:
            return 0.0

        def gap(shift: float) -> float:
            mean = exposure @ Expected(self.response, loc + shift, variance, variance).mean / exposure.sum()
            return float(self.response.link(mean) - self.response.link(observed))

        shifts, gaps = [0.0], [gap(0.0)]
        while abs(gaps[-1]) > 1e-9 and len(gaps) < 10:  # by secants, whose slope is 1 for the log link
            slope = (gaps[-1] - gaps[-2]) / (shifts[-1] - shifts[-2]) if len(gaps) > 1 else 1.0
            shifts.append(shifts[-1] - gaps[-1] / slope)
            gaps.append(gap(shifts[-1]))
        return shifts[-1]

    def __repr__(self) -> str:
        return describe("Expected", {"mean": self.mean, "sd": self.sd})

    def _moments(self, variance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sd, inverse_link = np.sqrt(variance), public(self.response.mean)
        count = int(np.clip(18 * np.nanmax(sd, initial=0) / _LONGEST_SPACING, 12, 200))
        centre = inverse_link(self.loc)
        first, second = np.zeros((2, *np.shape(centre)))
        for node, log_weight in zip(*normal_rule(count), strict=True):
            change = inverse_link(self.loc + node * sd) - centre
            first, second = first + np.exp(log_weight) * change, second + np.exp(log_weight) * change**2
        return centre + first, np.maximum(second - first**2, 0)
