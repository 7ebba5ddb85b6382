"""Amounts that are often zero, such as the cost of a policy's claims."""

from typing import NoReturn

import jax

from jaxbayes.core import xp
from jaxbayes.core.precision import ArrayLike
from jaxbayes.core.records import static
from jaxbayes.core.rules import Rule, amount
from jaxbayes.families.likelihood import Likelihood

POWERS = 1.02, 1.98


class Tweedie(Likelihood):
    """An average with the variance dispersion · mean^power / weight, for `fit` with a formula.

    Args:
        average: such as a policy's cost per year. It may be zero.
        weight: such as its years at risk.
        power: between 1 and 2. By default it is fitted, as the dispersion always is.

    Example:
        >>> costs = likelihoods.Tweedie([0, 1, 2, 1, 9, 6, 8, 9], power=1.5)
        >>> regions = {"region": ["north"] * 4 + ["south"] * 4}
        >>> fitted = jb.fit(costs, dist.Normal, formula="(1 | region)", covariates=regions, method="laplace")
        >>> fitted.effects["region"].ravel().round(1)
        array([-0.9,  0.9])
    """

    average: jax.Array
    weight: jax.Array
    power: float | None = static()

    documented = "average power weight"

    def __init__(self, average: ArrayLike, weight: ArrayLike = 1.0, power: float | None = None) -> None:
        if power is not None and not POWERS[0] <= power <= POWERS[1]:
            raise ValueError(f"power must be from {POWERS[0]} to {POWERS[1]}, but got {power}")
        vars(self)["power"] = None if power is None else float(power)
        self._store(average=average, weight=weight)

    def rules(self) -> list[Rule]:
        return [amount("average", self.average), amount("weight", self.weight)]

    @property
    def absent(self) -> jax.Array:
        return xp.isnan(self.average) | ~(self.weight > 0)

    @property
    def support(self) -> NoReturn:
        raise ValueError("Tweedie data can only be fitted with a formula, such as (1 | group)")

    def _log_prob(self, parameter: jax.Array) -> jax.Array:
        return self.support
