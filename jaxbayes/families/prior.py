"""The conjugate prior (F4.4) of a family that is known only by its log-normaliser."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxbayes.core.precision import derived, epsilon
from jaxbayes.core.records import static
from jaxbayes.core.rules import Rule, finite, non_negative, within
from jaxbayes.distributions.centred import Centred, Hyper
from jaxbayes.families.normalizer import LogNormalizer
from jaxbayes.numerics.linear import diagonal
from jaxbayes.numerics.quadrature.integrand import Factor
from jaxbayes.numerics.roots import Elementwise, locate_root, with_slope
from jaxbayes.numerics.support import Support
from jaxbayes.numerics.unimodal import Unimodal, integrate_outward, reach

Pairwise = Callable[[jax.Array, jax.Array], jax.Array]

_NODES = 72  # on each side of the mode


class ConjugateFamily(LogNormalizer):
    """A log-normaliser with what its conjugate priors need. It is a `ConjugateForm`."""

    log_base_measure: Pairwise | None = static()
    log_prior_normalizer: Pairwise | None = static()

    extra_weight: ClassVar[int] = 0

    def centre_rules(self, argument: str, centre: Any) -> list[Rule]:
        """What the mean of a proper prior must satisfy."""
        return [finite(argument, centre), within(argument, centre, self.data_range)]

    def from_hyper(self, hyper: Hyper) -> FamilyPrior:
        """The conjugate prior with x₀ / n₀ as its centre and 1 / n₀ as its dispersion."""
        kind = VectorPrior if self.event_ndim else ScalarPrior
        return kind.unchecked(centre=hyper.centre, dispersion=hyper.dispersion, family=self)


class CheckedVariance(NamedTuple):
    """A variance, and whether the computation behind it met its tolerance."""

    variance: jax.Array
    accurate: jax.Array


class FamilyPrior(Centred):
    """The distribution of the mean m(η) when η has density ∝ exp((centre·η - A(η)) / dispersion)."""

    family: ConjugateFamily = static()

    documented = "family"

    def event_ndim_of(self, name: str) -> int:
        return self.family.event_ndim if name == "centre" else 0

    def rules(self) -> list[Rule]:
        return [*self.family.centre_rules("centre", self.centre), non_negative("dispersion", self.dispersion)]

    def parameters(self) -> dict[str, Any]:
        return self.hyper._asdict()

    @property
    def support(self) -> Support:
        return self.family.support

    def factor(self) -> Factor:
        raise ValueError("a family's conjugate prior serves only data from that family")

    def log_normalizer(self) -> jax.Array:
        """The log of the integral of the unnormalised density, for a positive dispersion."""
        raise NotImplementedError

    def moments(self) -> CheckedVariance:
        """The variance, with its check."""
        raise NotImplementedError

    def _variance(self) -> jax.Array:
        return self.moments().variance


class ScalarPrior(FamilyPrior):
    """A scalar family's prior, by quadrature on a scale on which the domain has no ends."""

    def log_normalizer(self) -> jax.Array:
        return self._log_density(self._mode(), jnp.zeros(())) - self._unimodal().log_peak

    def moments(self) -> CheckedVariance:
        prior = self._spread_out()
        mode, line, mean = prior._mode(), prior._unimodal(), prior._mean()
        spread = self.family.variance(mode) * prior.dispersion

        def square(z: jax.Array) -> jax.Array:
            return (self.family.mean(self.family.domain.move(mode, z)) - mean) ** 2 / spread

        def log_envelope(z: jax.Array) -> jax.Array:
            return line.log_kernel(z) + jnp.log1p(square(z))

        def integrand(z: jax.Array) -> tuple[jax.Array, jax.Array]:
            log_kernel, slope = with_slope(line.log_kernel)(z)
            return square(z) * jnp.exp(log_kernel), abs(slope) * jnp.exp(log_kernel)

        (scaled, descent), cut_off = _integrate(integrand, log_envelope, line.width)
        variance = spread * scaled * jnp.exp(line.log_peak)
        infinite = prior._diverges(mode, log_envelope)
        # On each side the kernel falls from one to zero, which tests the rule.
        error = abs(descent - 2) + jnp.where(infinite, 0, cut_off)
        accurate = error < 10 * epsilon(mean) ** 0.5

        # Where the kernel is mostly rounding, the formula for quadratic variances is closer.
        eta = self.family.natural(jnp.where(self._is_point, prior.centre, self.centre))
        curvature = self.family.batched(self.family.variance_derivative(2), 0)(eta)
        quadratic = self.family.variance(eta) * prior.dispersion / (1 - prior.dispersion * curvature / 2)
        narrow = prior._rounding(mode) > jnp.maximum(epsilon(mean) ** 0.7, prior._skew(mode) ** 4)
        variance = jnp.where(infinite, jnp.inf, jnp.where(narrow, quadratic, variance))
        return CheckedVariance(jnp.where(self._is_point, 0, variance), accurate | narrow | self._is_point)

    def _mean(self) -> jax.Array:
        """F4.5, with the terms that appear where the density does not vanish at the domain's ends."""
        prior, mean = self._spread_out(), self.centre
        for sign, end in zip((1, -1), self.family.domain, strict=True):
            if math.isfinite(end):
                height = self.family.value(jnp.asarray(end, mean.dtype))
                closed = jnp.isfinite(height) & ~self._is_point
                log_density = (prior.centre * end - jnp.where(closed, height, 0)) / prior.dispersion
                log_density = jnp.where(closed, log_density - prior.log_normalizer(), -jnp.inf)
                mean += sign * prior.dispersion * jnp.exp(log_density)
        return mean

    def _log_density(self, origin: jax.Array, z: jax.Array) -> jax.Array:
        eta = self.family.domain.move(origin, z.astype(origin.dtype))
        in_eta = (self.centre * eta - self.family.value(eta)) / self.dispersion
        return in_eta + self.family.domain.log_stretch(eta)

    def _descent(self, origin: jax.Array) -> Callable[[jax.Array], tuple[jax.Array, jax.Array]]:
        """Minus the first two derivatives of the log density."""
        return with_slope(lambda z: -with_slope(lambda t: self._log_density(origin, t))(z)[1])

    def _mode(self) -> jax.Array:
        """The natural parameter at the mode. It only anchors the nodes, so it has no gradient."""
        domain, frozen = self.family.domain, lax.stop_gradient(self)
        origin = jnp.full(self.batch_shape, domain.middle, self.centre.dtype)
        return domain.move(origin, locate_root(frozen._descent(origin), jnp.zeros_like(origin), 1.0))

    def _unimodal(self) -> Unimodal:
        mode = self._mode()
        zero = jnp.zeros_like(mode)
        peak = self._log_density(mode, zero)
        width = lax.stop_gradient(lax.rsqrt(self._descent(mode)(zero)[1]))

        def log_kernel(z: jax.Array) -> jax.Array:
            return self._log_density(mode, z) - peak

        area, _ = _integrate(lambda z: jnp.exp(log_kernel(z)), log_kernel, width)
        return Unimodal(log_kernel, -jnp.log(area), width, zero, width, _NODES)

    def _rounding(self, eta: jax.Array) -> jax.Array:
        """The rounding error in the log density."""
        size = abs(self.centre * eta) + abs(self.family.value(eta)) + self.family.variance(eta)
        return epsilon(eta) * size / self.dispersion

    def _skew(self, eta: jax.Array) -> jax.Array:
        """About how far the prior is from normal."""
        slope = self.family.batched(self.family.variance_derivative(1), 0)(eta)
        return jnp.sqrt(self.dispersion * (1 + slope**2 / self.family.variance(eta)))

    def _diverges(self, mode: jax.Array, log_integrand: Elementwise) -> jax.Array:
        """Whether an integrand fails to fall off towards a finite end of the domain."""
        diverges = jnp.zeros(mode.shape, bool)
        for sign, end in zip((-1, 1), self.family.domain, strict=True):
            if math.isfinite(end):
                # Close to any other end than zero, the distance from it is lost to rounding.
                far = -sign * math.log(epsilon(mode)) * (0.6 if end else 2) * jnp.ones_like(mode)
                fall = log_integrand(0.9 * far) - log_integrand(far)
                diverges |= fall < 100 * epsilon(mode) ** 0.5
        return diverges

    def _to_line(self, value: jax.Array) -> tuple[jax.Array, jax.Array]:
        eta, domain = self.family.natural(value), self.family.domain
        return domain.offset(self._mode(), eta), jnp.log(self.family.variance(eta)) + domain.log_stretch(eta)

    def _from_line(self, coordinate: jax.Array) -> jax.Array:
        return self.family.mean(self.family.domain.move(self._mode(), coordinate))

    @property
    def _is_point(self) -> jax.Array:
        low, high = self.family.data_range
        return (self.dispersion == 0) | (self.centre == low) | (self.centre == high)


class VectorPrior(FamilyPrior):
    """A vector family's prior. Its normaliser, if needed, is the one that the family states."""

    documented = "covariance"

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self.centre.shape[-1:]

    @derived
    def covariance(self) -> jax.Array:
        """The covariance matrix; exact if the variance is quadratic in the mean."""
        return self._covariance()[0]

    def log_normalizer(self) -> jax.Array:
        if self.family.log_prior_normalizer is None:
            raise ValueError("a vector family needs a log_prior_normalizer for densities and for fit")
        stated = jnp.vectorize(self.family.log_prior_normalizer, signature="(k),()->()")
        return stated(self.centre / self.dispersion[..., None], 1 / self.dispersion)

    def moments(self) -> CheckedVariance:
        covariance, exact = self._covariance()
        return CheckedVariance(diagonal(covariance), exact)

    def _covariance(self) -> tuple[jax.Array, jax.Array]:
        """Solve Var[m] = dispersion E[V(m)], with V replaced by its quadratic at the centre."""

        def one_row(eta: jax.Array, dispersion: jax.Array) -> tuple[jax.Array, jax.Array]:
            size = len(eta) ** 2
            bend = self.family.variance_derivative(2)
            system = jnp.eye(size, dtype=eta.dtype) - dispersion / 2 * bend(eta).reshape(size, size)
            solved = jnp.linalg.solve(system, dispersion * self.family.variance(eta).ravel())
            covariance = solved.reshape(len(eta), -1)
            elsewhere = self.family.domain.move(eta, jnp.linspace(0.1, 0.3, len(eta), dtype=eta.dtype))
            exact = dispersion * abs(bend(elsewhere) - bend(eta)).max() < epsilon(eta) ** 0.5
            return jnp.where((diagonal(covariance) < 0).any(), jnp.inf, covariance), exact

        rows = jnp.vectorize(one_row, signature="(k),()->(k,k),()")
        return rows(self.family.natural(self.centre), self.dispersion)

    def _log_prob(self, value: jax.Array) -> jax.Array:
        eta = self.family.natural(value)
        log_kernel = (jnp.sum(self.centre * eta, axis=-1) - self.family.value(eta)) / self.dispersion
        return log_kernel - self.log_normalizer() - jnp.linalg.slogdet(self.family.variance(eta))[1]

    def _cdf(self, value: jax.Array) -> jax.Array:
        raise self._lacks("cdf")

    def _quantile(self, probability: jax.Array) -> jax.Array:
        raise self._lacks("quantile")

    def _sample(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        raise self._lacks("sample")


def _integrate(
    integrand: Callable[[jax.Array], Any], log_envelope: Elementwise, width: jax.Array
) -> tuple[Any, jax.Array]:
    """The integral over the line, and the size of the envelope where it was cut off."""

    def side(sign: jax.Array) -> tuple[Any, jax.Array]:
        end = reach(lambda t: log_envelope(sign * t), width)
        area = integrate_outward(lambda t: integrand(sign * t), end, width, _NODES)
        return area, jnp.exp(log_envelope(sign * end))

    both = jax.vmap(side)(jnp.array([-1, 1], width.dtype))
    return jax.tree.map(lambda x: x.sum(axis=0), both)
