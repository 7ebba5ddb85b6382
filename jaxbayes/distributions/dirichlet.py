"""The Dirichlet distribution."""

from typing import Any, ClassVar

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.precision import ArrayLike, cached
from jaxbayes.core.records import events
from jaxbayes.core.rules import Rule
from jaxbayes.core.summaries import uses_xp
from jaxbayes.distributions.base import Names, positive_arguments
from jaxbayes.distributions.beta import Beta
from jaxbayes.distributions.centred import Centred, Hyper
from jaxbayes.distributions.gamma import draw_log_gamma, log_power_limit
from jaxbayes.numerics.elementary import ratio
from jaxbayes.numerics.special import log_gamma_peak, log_poisson
from jaxbayes.numerics.support import POSITIVE, UNIT


@uses_xp
class Dirichlet(Centred):
    """The conjugate prior of category probabilities, which lie on the last axis.

    Its centre is the mean and its dispersion 1 / sum(alpha).

    Args:
        alpha: the count in each category that the prior is worth.

    Example:
        >>> dist.Dirichlet([1, 1, 2]).mean
        array([0.25, 0.25, 0.5 ])
    """

    centre: jax.Array = events(1)

    parameter_ranges: ClassVar = {"alpha": POSITIVE}
    dispersion_names: ClassVar[Names] = ("dispersion", "concentration")
    event_ndim: ClassVar[int] = 1
    support = UNIT
    documented = "alpha covariance"

    def __init__(self, alpha: ArrayLike) -> None:
        (a,) = positive_arguments(alpha=alpha)
        if np.ndim(a) == 0:
            raise ValueError("alpha needs one value per category")
        self._store(centre=a / a.sum(axis=-1, keepdims=True), dispersion=1 / a.sum(axis=-1))

    @cached
    def alpha(self) -> jax.Array:
        """The shapes: infinite for a point mass."""
        return self._marginals().alpha

    @cached
    def concentration(self) -> jax.Array:
        """The sum of the shapes."""
        return ratio(1, self.dispersion, np.inf)

    @cached
    def covariance(self) -> jax.Array:
        """The covariance matrix."""
        mean = self.mean[..., None]
        identity = np.eye(self.event_shape[0], dtype=mean.dtype)
        return mean * (identity - mean.mT) * (self.dispersion / (1 + self.dispersion))[..., None, None]

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self.centre.shape[-1:]

    @classmethod
    def centre_rules(cls, argument: str, centre: Any) -> list[Rule]:
        total = centre.sum(axis=-1, keepdims=True)
        return [
            *super().centre_rules(argument, centre),
            Rule(argument, "sum to 1", total, abs(total - 1) > 1e-5),
        ]

    def _marginals(self) -> Beta:
        return Beta.from_hyper(Hyper(self.centre, self.dispersion[..., None]))

    def _shapes(self) -> tuple[jax.Array, jax.Array]:
        """The shapes and their sum, with harmless stand-ins for a point mass and for empty cells."""
        total = ratio(1, self.dispersion, 1)
        return xp.where(self.centre > 0, self.centre * total[..., None], 1), total

    def _log_prob(self, value: jax.Array) -> jax.Array:
        alpha, total = self._shapes()
        share = xp.where(value > 0, value, 1)
        cells = log_poisson(alpha, total[..., None] * share) + xp.log(alpha / share)
        cells = xp.where(value > 0, cells, log_power_limit(alpha - 1, total[..., None]))
        cells = xp.where(self.centre > 0, cells, xp.where(value == 0, 0, -np.inf))
        on_simplex = (value >= 0).all(axis=-1) & (abs(value.sum(axis=-1) - 1) <= 1e-5)
        density = xp.where(on_simplex, cells.sum(axis=-1) - log_gamma_peak(total), -np.inf)
        point = xp.where((value == self.centre).all(axis=-1), np.inf, -np.inf)
        return xp.where(xp.isnan(value).any(axis=-1), np.nan, xp.where(self.dispersion == 0, point, density))

    def _cdf(self, value: jax.Array) -> jax.Array:
        return self._marginals()._cdf(value)

    def _quantile(self, probability: jax.Array) -> jax.Array:
        return self._marginals()._quantile(probability)

    def _shared_quantiles(self, probabilities: np.ndarray) -> jax.Array | None:
        return self._marginals()._shared_quantiles(probabilities)

    def _ends(self) -> tuple[jax.Array, jax.Array]:
        return self._marginals()._ends()

    def _sample(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        alpha, _ = self._shapes()
        draws = jax.nn.softmax(draw_log_gamma(key, alpha, shape) + xp.log(alpha), where=self.centre > 0)
        return xp.where(self.dispersion[..., None] == 0, self.centre, draws)

    def _variance(self) -> jax.Array:
        return self._marginals()._variance()
