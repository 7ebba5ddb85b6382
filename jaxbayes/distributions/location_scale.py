"""Distributions with a location and a scale: priors and noise for the location model."""

import dataclasses
import inspect
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.layout import flatten
from jaxbayes.core.precision import ArrayLike, epsilon
from jaxbayes.core.rules import Rule, finite, non_negative, positive
from jaxbayes.distributions.base import Distribution
from jaxbayes.distributions.shifts import Shifts
from jaxbayes.numerics.quadrature import summaries
from jaxbayes.numerics.quadrature.integrand import Integrand, lay_out
from jaxbayes.numerics.quadrature.scale_mixture import Mixing
from jaxbayes.numerics.roots import with_slope
from jaxbayes.numerics.special import LOG_2PI
from jaxbayes.numerics.support import POSITIVE, REAL, Support

LogDensity = Callable[[jax.Array], jax.Array]

_LOWEST_REFERENCE = -1e30  # stands in for the log of a density of zero


class Shape(NamedTuple):
    """What `shape` declares."""

    start: float
    bounds: Support
    support: Support
    reciprocal: bool
    hyperprior: LogDensity | None

    def is_outside(self, value: Any) -> Any:
        """Whether a value is impossible."""
        return ((value > self.support.low) & (value < self.support.high)) ^ True

    def move(self, origin: jax.Array, offset: jax.Array) -> jax.Array:
        """The value at an offset from the origin, in the coordinate that a fit searches."""
        return 1 / (1 / origin + offset) if self.reciprocal else self.support.move(origin, offset)

    def offset(self, origin: jax.Array, value: jax.Array) -> jax.Array:
        """The inverse of `move`."""
        return 1 / value - 1 / origin if self.reciprocal else self.support.offset(origin, value)

    def offsets(self, origin: jax.Array) -> list[Any]:
        """Those of the bounds, in order."""
        return [self.offset(origin, origin * 0 + x) for x in self.bounds[:: -1 if self.reciprocal else 1]]

    def log_hyperprior(self, value: jax.Array) -> jax.Array:
        """The log density of the value."""
        if self.hyperprior is not None:
            return self.hyperprior(value)
        sd = float(self.support.offset(self.bounds.low, np.float64(self.bounds.high))) / 4  # type: ignore[arg-type]
        z = self.support.offset(self.start, value) / sd
        return -(z * z + LOG_2PI) / 2 - math.log(sd) - self.support.log_stretch(value)

    def rule(self, name: str, value: Any) -> Rule:
        """The rule that a value lies in the support."""
        if self.support == POSITIVE:
            return positive(name, value)
        return Rule(name, f"lie in {self.support}", value, self.is_outside(value))


def shape(
    start: float,
    bounds: tuple[float, float],
    support: tuple[float, float] = POSITIVE,
    *,
    reciprocal: bool = False,
    hyperprior: LogDensity | None = None,
) -> Any:
    """Declare a field of a `LocationScale` as a shape parameter, which is then checked, fitted and saved.

    Args:
        start: where a fit of the class starts.
        bounds: the range that maximum likelihood searches.
        support: the open interval of possible values.
        reciprocal: search in 1 / value, which suits a density that has a limit as the value grows.
            Otherwise the search is in the value, its log or its logit, as the support requires.
        hyperprior: the log density of the value for `method="bayes"`. By default the value, its log or
            its logit is normal about the start, with a quarter of the bounds' width as its sd.

    Example:
        >>> class SkewLogistic(dist.LocationScale):
        ...     skew: float = dist.shape(start=1.0, bounds=(0.1, 10))
        ...
        ...     def _log_standard(self, z):
        ...         return jnp.log(self.skew) - z - (self.skew + 1) * jnp.logaddexp(0, -z)
        >>> SkewLogistic(2, loc=1)
        SkewLogistic(skew=2, loc=1, scale=1)
    """
    if not support[0] < bounds[0] < bounds[1] < support[1] or not bounds[0] <= start <= bounds[1]:
        raise ValueError(
            f"the start {start} must lie in the bounds {bounds}, and those inside {tuple(support)}"
        )
    if reciprocal and support[0] < 0:
        raise ValueError("only a positive shape can be searched in its reciprocal")
    declared = Shape(
        float(start), Support(*map(float, bounds)), Support(*map(float, support)), reciprocal, hyperprior
    )
    return dataclasses.field(metadata={"shape": declared})


def gamma_hyperprior(rate: float) -> LogDensity:
    """The gamma of shape 2, which at a rate of 0.1 is Juárez and Steel's (2010) prior for Student's df."""
    return lambda value: xp.log(rate**2 * value) - rate * value


class LocationScale(Distribution):
    """loc + scale * z, for a standard variable z. A scale of zero gives a point mass.

    A subclass declares its `shape` fields, and states the normalised log density of z in `_log_standard`.
    Its constructor takes the shapes, then `loc` and `scale`. The features of z should be about 1 wide.
    It lists its `kinks` and `modes`, unless it is smooth with one peak near zero. All else is numerical.

    Args:
        loc: the value at z = 0.
        scale: what multiplies z.

    Example:
        >>> class Gumbel(dist.LocationScale):
        ...     def _log_standard(self, z):
        ...         return -z - jnp.exp(-z)
        >>> print(Gumbel(loc=2).log_prob(2))
        -1.0
    """

    loc: jax.Array
    scale: jax.Array

    parameter_ranges: ClassVar = {"loc": REAL, "scale": POSITIVE}
    shapes: ClassVar[dict[str, Shape]] = {}
    """The declaration of each shape field."""
    trusted: ClassVar[bool] = False
    """Whether the density is known to be analytic apart from its kinks."""
    singular: ClassVar[bool] = True
    """Whether it may have a pole or an infinite slope at a kink."""
    piecewise_linear: ClassVar[bool] = False
    """Whether its log is concave, and straight between kinks."""
    linear_in_scale: ClassVar[bool] = False
    """Whether a marginal is linear in a small scale, as with Cauchy tails, rather than in its square."""

    documented = "loc scale"

    def __init_subclass__(cls, init: bool = False) -> None:
        super().__init_subclass__(init=False)
        fields = dataclasses.fields(cls)
        inherited = cls.shapes
        cls.shapes = {field.name: field.metadata["shape"] for field in fields if "shape" in field.metadata}
        ranges = {name: declared.support for name, declared in cls.shapes.items()}
        cls.parameter_ranges = ranges | LocationScale.parameter_ranges
        if inherited.keys() != cls.shapes.keys() and "__init__" not in vars(cls):
            cls.__init__ = _constructor(cls.shapes)  # type: ignore[method-assign]

    def __init__(self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0) -> None:
        self._store(loc=loc, scale=scale)

    @property
    def kinks(self) -> tuple[float, ...]:
        """Where the density of z is not smooth."""
        return ()

    @property
    def modes(self) -> tuple[float, ...]:
        """Where the density of z peaks."""
        return (0.0,)

    def rules(self) -> list[Rule]:
        shapes = (declared.rule(name, getattr(self, name)) for name, declared in self.shapes.items())
        return [finite("loc", self.loc), non_negative("scale", self.scale), *shapes]

    def point_mass(self) -> tuple[jax.Array, jax.Array]:
        return self.scale == 0, self.loc

    def mixing(self) -> Mixing | None:
        """The density of z's variance, if z is a scale mixture of normals that has its own rule."""
        return None

    def harmless(self) -> Self:
        """The same, with a stand-in for each impossible value and each scale of zero. No shape changes."""
        shapes = {
            name: xp.where(declared.is_outside(value := getattr(self, name)), declared.start, value)
            for name, declared in self.shapes.items()
        }
        scale = xp.where((self.scale > 0) & (self.scale < np.inf), self.scale, 1)
        return self.replace(loc=xp.where(xp.isfinite(self.loc), self.loc, 0), scale=scale, **shapes)

    def factor(self) -> Shifts:
        return self.harmless().as_shifts(sign=1)

    def as_shifts(self, sign: int) -> Shifts:
        """Flat, valid rows as a factor for quadrature. The sign is 1 for a prior and -1 for noise."""
        return Shifts(lay_out(self), sign)

    def _log_standard(self, z: jax.Array) -> jax.Array:
        """The log density of z, less `_log_normaliser`."""
        raise NotImplementedError

    def _log_normaliser(self) -> Any:
        """A term of the log density that is free of z, if it is costly."""
        return 0.0

    def _outline(self) -> tuple[Any, Any]:
        """The scale and 1 / df of a Student t that is roughly like z."""
        return 1.0, 1 / 3

    def _tail_exponent(self) -> Any:
        """The power of |z| by which the density falls."""
        far = 1e7 if self.loc.dtype == np.float64 else 1e3
        logs = xp.stop_gradient(self._log_standard(self._points(-far, far, -10 * far, 10 * far)))
        exponents = xp.where(logs[2:] > -np.inf, (logs[:2] - logs[2:]) / math.log(10), np.inf)
        return xp.round(exponents.min(axis=0), 3)

    def _off_pole(self, z: jax.Array) -> jax.Array:
        """z, moved to where the density and its slope are finite."""
        for kink in self.kinks if self.singular else ():
            # To whichever side has more density, in case the kink ends the support.
            left, right = self._log_standard(self._points(kink - 1e-6, kink + 1e-6))
            beside = xp.where(left > right, xp.full_like(left, kink - 1e-6), kink + 1e-6)
            z = xp.where(abs(z - kink) < 1e-6, beside, z)
        return z

    def _log_reference(self, origin: jax.Array) -> jax.Array:
        """`_log_standard` at the origin, kept finite."""
        value = self._log_standard(self._off_pole(origin))
        return value if self.trusted else xp.where(value > -np.inf, value, _LOWEST_REFERENCE)

    def _log_ratio(self, z: jax.Array, origin: jax.Array, step: jax.Array) -> jax.Array:
        """The log density at z = origin + step, less `_log_reference`. Light tails need the step."""
        return self._log_standard(z) - self._log_reference(origin)

    def _sum_log_ratios(
        self, z: jax.Array, origin: jax.Array, step: jax.Array, present: jax.Array
    ) -> jax.Array:
        """`_log_ratio` summed over the first axis."""
        return xp.where(present, self._log_ratio(xp.where(present, z, 1), origin, step), 0).sum(axis=0)

    def _kink_weight(self, kink: float, shift: jax.Array) -> jax.Array:
        """See `Factor.kink_terms`: half the jump in the log density's slope, times the shift squared.

        NaN, which refuses the derivative, at a jump or where the slope is unbounded.
        """
        gap = epsilon(shift) ** 0.6 * (1 + abs(kink))
        logs, slopes = with_slope(self._log_standard)(self._points(*(kink + gap * k for k in (-1, 1, -8, 8))))
        bend = slopes[1] - slopes[0]
        bend = xp.where(abs(slopes[3] - slopes[2] - bend) < 1e-2 * (1 + abs(bend)), bend, np.nan)
        jump = xp.where(abs(logs[1] - logs[0]) < 1e3 * gap, xp.zeros_like(bend), np.nan)
        return _weight(shift, *xp.stop_gradient((jump, bend)))

    def _points(self, *values: float) -> jax.Array:
        """Values of z along a new first axis."""
        ones = (1,) * max(np.ndim(x) for x in jax.tree.leaves(self))
        return xp.zeros_like(self.loc, shape=()) + np.array(values, self.loc.dtype).reshape(-1, *ones)

    def _standard_cdf(self, z: jax.Array) -> jax.Array:
        return summaries.shares(_alone, self._standard(), z)[0]

    def _standard_quantile(self, probability: jax.Array) -> jax.Array:
        return summaries.quantile(_alone, self._standard(), probability)

    def _standard_mean(self) -> Any:
        return self._standard_moments().mean

    def _standard_variance(self) -> Any:
        return self._standard_moments().variance

    def _standard_moments(self) -> summaries.Integral:
        standard = self._standard()
        rows = flatten(standard, standard.batch_shape, keep_shared=True)
        found = summaries.moments(Integrand((rows.factor(),), order=2))
        return jax.tree.map(lambda x: x.reshape(standard.batch_shape), found)

    def _draw(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """Draws of z."""
        return self._standard_quantile(self._uniform(key, shape))

    def _standard(self) -> Self:
        return self.replace(loc=xp.zeros_like(self.loc, shape=()), scale=xp.ones_like(self.loc, shape=()))

    def _standardise(self, value: jax.Array) -> tuple[jax.Array, jax.Array]:
        scale = xp.where(self.scale == 0, 1, self.scale)
        return (value - self.loc) / scale, scale

    def _log_prob(self, value: jax.Array) -> jax.Array:
        z, scale = self._standardise(value)
        off_pole = xp.where(self.scale == 0, 1, z)
        density = self._log_standard(off_pole) + (self._log_normaliser() - xp.log(scale))
        return xp.where(self.scale == 0, xp.where(z == 0, xp.full_like(z, np.inf), -np.inf), density)

    def _cdf(self, value: jax.Array) -> jax.Array:
        z, _ = self._standardise(value)
        return xp.where(self.scale == 0, (z >= 0).astype(z.dtype), self._standard_cdf(z))

    def _quantile(self, probability: jax.Array) -> jax.Array:
        return self.loc + self.scale * self._standard_quantile(probability)

    def _ends(self) -> tuple[jax.Array, jax.Array]:
        reach = xp.where(self.scale == 0, self.scale, np.inf)
        return self.loc - reach, self.loc + reach

    def _sample(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return self.loc + self.scale * self._draw(key, shape)

    def _mean(self) -> jax.Array:
        return self.loc + _scaled(self.scale, self._standard_mean())

    def _variance(self) -> jax.Array:
        return _scaled(self.scale**2, self._standard_variance())


class Symmetric(LocationScale, init=False):
    """A built-in density, whose form is known: it is even, and has light tails unless it says otherwise."""

    trusted: ClassVar[bool] = True
    singular: ClassVar[bool] = False

    def _tail_exponent(self) -> Any:
        return math.inf

    def _off_pole(self, z: jax.Array) -> jax.Array:
        return xp.where(abs(z) < 1e-6, 1e-6, z) if self.singular else z

    def _kink_weight(self, kink: float, shift: jax.Array) -> jax.Array:
        raise NotImplementedError

    def _standard_mean(self) -> Any:
        return xp.where(self._tail_exponent() > 2, xp.zeros_like(self.scale), np.nan)


def _scaled(factor: jax.Array, moment: Any) -> jax.Array:
    """The product, which is zero for a point mass. A moment that does not exist stays out of gradients."""
    moment = moment + xp.zeros_like(factor)
    exists = xp.isfinite(moment)
    return xp.where(exists | (factor == 0), factor * xp.where(exists, moment, 0), moment)


def _constructor(shapes: dict[str, Shape]) -> Callable[..., None]:
    defaults = dict.fromkeys(("self", *shapes), inspect.Parameter.empty) | {"loc": 0.0, "scale": 1.0}
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(name, kind, default=x) for name, x in defaults.items()])

    def construct(*args: Any, **kwargs: Any) -> None:
        given = signature.bind(*args, **kwargs)
        given.apply_defaults()
        given.arguments.pop("self")._store(**given.arguments)

    construct.__signature__ = signature  # type: ignore[attr-defined]
    return construct


# jump * shift + bend * shift² / 2 at shift = 0, such that a NaN reaches only the derivative it belongs to.
@jax.custom_jvp
def _weight(shift: jax.Array, jump: jax.Array, bend: jax.Array) -> jax.Array:
    return xp.zeros_like(shift)


@jax.custom_jvp
def _weight_slope(shift: jax.Array, jump: jax.Array, bend: jax.Array) -> jax.Array:
    return xp.zeros_like(shift) + jump


_weight.defjvps(lambda tangent, _, *point: tangent * _weight_slope(*point), None, None)
_weight_slope.defjvps(lambda tangent, _, shift, jump, bend: tangent * bend, None, None)


def _alone(rows: LocationScale) -> summaries.Factors:
    return (rows.factor(),)
