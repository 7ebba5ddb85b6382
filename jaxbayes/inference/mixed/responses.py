"""How counts and amounts depend on a row's linear predictor η.

A row's log likelihood is total · θ(η) - weight · A(θ(η)), and a part that is free of η. Its derivatives are
JAX's. A response's own parameters, such as a shape, are functions of a vector of coordinates.
"""

import dataclasses
import math
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import families, likelihoods
from jaxbayes.core import xp
from jaxbayes.families.observed import Observed
from jaxbayes.likelihoods.tweedie import POWERS
from jaxbayes.numerics import tweedie
from jaxbayes.numerics.elementary import softplus
from jaxbayes.numerics.special import log_negative_binomial
from jaxbayes.numerics.support import POSITIVE, REAL, UNIT, Support

_LONGEST_STEP = 1.5
_SHAPE_SCALE = 0.01  # 1 / shape has a flat prior below this, and is log-uniform above
_LARGEST_SHAPE = 1e7


class Outcomes(NamedTuple):
    """The rows. Those that carry no information hold harmless numbers."""

    total: Any
    weight: Any
    exposure: Any
    """The expected total over the mean."""
    is_used: Any
    """1 or 0."""
    tilt: Any
    """A slope in η that is added to the log likelihood of separated rows."""
    unit: Any
    """The overall mean."""


@dataclasses.dataclass(frozen=True)
class Response:
    """An exponential family with nothing to fit. η is θ, or its log or logit where θ is bounded."""

    family: Any
    fits_shape: bool = False
    size: float | None = None
    """A negative binomial's size for every row. The weights are then only exposures."""

    name: ClassVar[str | None] = None
    """The model's name in a saved fit."""
    has_log_link: ClassVar[bool] = False
    noise_names: ClassVar[tuple[str, ...]] = ()
    """The parameters that can be fitted."""

    @property
    def means(self) -> Support:
        """The range of the mean."""
        return POSITIVE if self.has_log_link else self.family.data_range

    @property
    def bounds(self) -> list[tuple[float, float]]:
        """The bounds of each coordinate."""
        return []

    @property
    def is_linear(self) -> bool:
        """Whether η may have any scale, as for normal data."""
        return self.means == REAL and self.family.domain == REAL

    @property
    def prior_sd(self) -> float:
        """The scale of a half-normal factor in the prior of each factor's sd."""
        return math.inf if self.is_linear else 2.5 if self.has_log_link else 5.0

    def require_fittable(self, data: Any) -> None:
        """Raise for valid rows that no such model can have made."""

    def towards(self, eta: Any, target: Any) -> Any:
        """A step in η, no longer than a quadratic can be trusted for."""
        return target if self.is_linear else eta + xp.clip(target - eta, -_LONGEST_STEP, _LONGEST_STEP)

    def start(self, dispersion: Any) -> list[Any]:
        """The coordinates at which the variance is about this multiple of that at `start(1)`."""
        return []

    def parameters(self, coordinates: jax.Array, unit: Any) -> dict[str, Any]:
        """The parameters at these coordinates, by name."""
        return {}

    def log_prior(self, coordinates: jax.Array) -> Any:
        """The coordinates' log prior, for `bayes`."""
        return 0 * coordinates.sum(axis=-1)

    def mean(self, eta: Any) -> Any:
        """The inverse link."""
        return xp.exp(eta) if self.has_log_link else self.family.mean(self.family.domain.from_line(eta))

    def link(self, mean: Any) -> Any:
        """η at a mean."""
        return xp.log(mean) if self.has_log_link else self.family.domain.to_line(self.family.natural(mean))

    def log_kernel(self, rows: Outcomes, eta: jax.Array, coordinates: jax.Array) -> jax.Array:
        """The part of the log likelihood that depends on η."""
        natural = self.family.domain.from_line(eta)
        return rows.total * natural - rows.weight * self.family.value(natural)

    def log_constant(self, rows: Outcomes, coordinates: jax.Array) -> jax.Array:
        """The part of the log likelihood that is free of η."""
        measure = self.family.log_base_measure
        return 0 * rows.total if measure is None else jnp.vectorize(measure)(rows.total, rows.weight)


class Binomial(Response):
    """The logit link."""

    name, means = "binomial", UNIT

    def mean(self, eta: Any) -> Any:
        return 1 / (1 + xp.exp(-eta))

    def link(self, mean: Any) -> Any:
        return UNIT.to_line(mean)


class Poisson(Response):
    """The log link."""

    name, has_log_link = "poisson", True


class Gamma(Response):
    """The average of a row has the shape `shape` times its weight."""

    name, has_log_link, noise_names = "gamma", True, ("shape",)

    def require_fittable(self, data: Any) -> None:
        if (zeros := np.flatnonzero(data.usable & ~data.fittable)).size:
            raise ValueError(
                f"gamma data must be positive, but row {zeros[0]} is 0; Tweedie data allow zeros"
            )

    @property
    def bounds(self) -> list[tuple[float, float]]:
        return [(-30, 30)] * self.fits_shape

    def start(self, dispersion: Any) -> list[Any]:
        return [-xp.log(dispersion)] * self.fits_shape

    def parameters(self, coordinates: jax.Array, unit: Any) -> dict[str, Any]:
        return {"shape": xp.exp(coordinates[..., 0])} if self.fits_shape else {}

    def log_kernel(self, rows: Outcomes, eta: jax.Array, coordinates: jax.Array) -> jax.Array:
        return self.parameters(coordinates, 1).get("shape", 1) * super().log_kernel(rows, eta, coordinates)

    def log_constant(self, rows: Outcomes, coordinates: jax.Array) -> jax.Array:
        shape = self.parameters(coordinates, 1).get("shape", 1)
        weight = shape * rows.weight
        return self.family.log_base_measure(shape * rows.total, weight) + jnp.log(weight)


class NegativeBinomial(Response):
    """A count of mean m has the variance m + m² / (shape · weight). The exposure only scales m."""

    name, has_log_link, noise_names = "negative-binomial", True, ("shape",)

    @property
    def bounds(self) -> list[tuple[float, float]]:
        return [(math.log(_SHAPE_SCALE), 12)] * self.fits_shape

    def start(self, dispersion: Any) -> list[Any]:
        return [0 * dispersion - 1] * self.fits_shape

    def parameters(self, coordinates: jax.Array, unit: Any) -> dict[str, Any]:
        if not self.fits_shape:
            return {}
        excess = _SHAPE_SCALE * xp.expm1(coordinates[..., 0] - math.log(_SHAPE_SCALE))
        return {"shape": 1 / (excess + 1 / _LARGEST_SHAPE)}

    def log_kernel(self, rows: Outcomes, eta: jax.Array, coordinates: jax.Array) -> jax.Array:
        """With x the log of m over the size, θ = x - A and A = log(1 + eˣ)."""
        size = rows.weight * self.parameters(coordinates, 1).get("shape", 1)
        logs = eta + jnp.log(rows.exposure)
        return rows.total * logs - (rows.total + size) * softplus(logs - jnp.log(size))

    def log_constant(self, rows: Outcomes, coordinates: jax.Array) -> jax.Array:
        size, mean = rows.weight * self.parameters(coordinates, 1).get("shape", 1), rows.total + 1
        kernel = self.log_kernel(rows, jnp.log(mean / rows.exposure), coordinates)
        return log_negative_binomial(rows.total, mean, 1 / size) - kernel


@dataclasses.dataclass(frozen=True)
class Tweedie(Response):
    """The average of a row has the variance dispersion · mean^power / weight."""

    power: float | None = None
    """None if it is fitted."""

    name, has_log_link, noise_names = "tweedie", True, ("dispersion", "power")

    def require_fittable(self, data: Any) -> None:
        if not np.any(data.usable & (data.average > 0)):
            raise ValueError("every amount is 0, so nothing shows how large they can be")

    @property
    def bounds(self) -> list[tuple[float, float]]:
        logits = [math.log((x - 1) / (2 - x)) for x in POWERS]
        return [(-30, 30), *[(logits[0], logits[1])] * (self.power is None)]

    def start(self, dispersion: Any) -> list[Any]:
        return [xp.log(dispersion), *[0 * dispersion] * (self.power is None)]

    def parameters(self, coordinates: jax.Array, unit: Any) -> dict[str, Any]:
        last = coordinates[..., -1]
        power = self.power + 0 * last if self.power else 1 + 1 / (1 + xp.exp(-last))
        return {"dispersion": xp.exp(coordinates[..., 0]) * unit ** (2 - power), "power": power}

    def log_prior(self, coordinates: jax.Array) -> Any:
        """The power is uniform."""
        return -2 * xp.log(xp.cosh(coordinates[..., 1:] / 2)).sum(axis=-1)

    def log_kernel(self, rows: Outcomes, eta: jax.Array, coordinates: jax.Array) -> jax.Array:
        """θ = m^(1 - p) / (1 - p) and A = m^(2 - p) / (2 - p), with amounts in units of the overall mean."""
        power, logs = self.parameters(coordinates, 1)["power"], eta - jnp.log(rows.unit)
        natural, normaliser = (jnp.exp(x * logs) / x for x in (1 - power, 2 - power))
        return (rows.total / rows.unit * natural - rows.weight * normaliser) * jnp.exp(-coordinates[0])

    def log_constant(self, rows: Outcomes, coordinates: jax.Array) -> jax.Array:
        dispersion, power = self.parameters(coordinates, 1).values()
        amount = rows.total / (rows.weight * rows.unit)
        density = tweedie.log_base_measure(amount, dispersion / rows.weight, power)
        return density - jnp.where(amount > 0, jnp.log(rows.unit), 0)


BUILT_IN = {
    kind.name: kind(family)
    for kind, family in (
        (Binomial, families.binomial),
        (Poisson, families.poisson),
        (Gamma, families.gamma),
        (NegativeBinomial, families.negative_binomial),
        (Tweedie, None),
    )
}


def response_of(data: Any, fit_noise: bool, size: float | None = None) -> Response:
    """The response for these data. With `fit_noise`, a shape or a size is known only up to a factor."""
    if isinstance(data, likelihoods.Tweedie):
        return Tweedie(None, power=data.power)
    family = getattr(data, "family", None)
    if family is None or data.event_shape or isinstance(data, likelihoods.Location):
        raise ValueError(
            "a formula needs Normal, Binomial, Poisson, NegativeBinomial, Gamma or Tweedie data, "
            f"or those of a scalar ExponentialFamily, but got {type(data).__name__}"
        )
    known = [x for x in BUILT_IN.values() if x.family == family and not isinstance(data, Observed)]
    if fit_noise and not (known and isinstance(known[0], Gamma | NegativeBinomial)):
        raise ValueError(f"{type(data).__name__} data have no noise to fit; leave fit_noise out")
    return dataclasses.replace(known[0] if known else Response(family), fits_shape=fit_noise, size=size)


def outcomes_of(data: Any, response: Response, is_complete: np.ndarray) -> Outcomes:
    """The data's rows. A negative binomial's parameter is its mean over its size, which is its exposure."""
    is_used = data.usable & is_complete
    total, weight = (
        (data.average * data.weight, data.weight) if isinstance(response, Tweedie) else data.statistics()
    )
    weight = xp.where(is_used, weight, 1)
    total = xp.where(is_used, total, response.means.middle)
    used = is_used.astype(total.dtype)
    unit = xp.stop_gradient((used * total).sum() / (used * weight).sum())
    sizes = 0 * weight + response.size if response.size else weight
    return Outcomes(total, sizes, weight, used, xp.zeros_like(unit), xp.where(unit > 0, unit, 1))
