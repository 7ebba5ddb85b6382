"""The conjugate prior of any family, in Fienberg's parameters."""

from typing import Any, ClassVar, Protocol

import jax
import numpy as np

from jaxbayes.core.precision import ArrayLike
from jaxbayes.core.records import events, static
from jaxbayes.core.rules import Rule, finite, non_negative
from jaxbayes.core.summaries import uses_xp
from jaxbayes.distributions.base import Distribution, Names
from jaxbayes.distributions.centred import Hyper, from_mean
from jaxbayes.numerics.support import Support


class ConjugateForm(Protocol):
    """The conjugate priors of one family: a class such as `Beta`, or an `ExponentialFamily`."""

    @property
    def event_ndim(self) -> int:
        """0 for scalars and 1 for vectors."""

    @property
    def support(self) -> Support:
        """Where the mean parameter lies."""

    @property
    def extra_weight(self) -> int:
        """See `Centred.extra_weight`."""

    def centre_rules(self, argument: str, centre: Any) -> list[Rule]:
        """What a centre, or a mean, must satisfy."""

    def from_hyper(self, hyper: Hyper) -> Distribution:
        """The member with this centre and dispersion."""


@uses_xp
class Conjugate(Distribution):
    """The conjugate prior (F4.4) of whichever likelihood it meets.

    Its density in the natural parameter is proportional to exp((mean η - A(η)) / dispersion).
    `dispersion` is 1 / n₀, so 0 means no heterogeneity. It has a density of its own only when
    it has a `family`, as the result of `fit` does.

    Args:
        mean: the mean of the prior's imaginary observations.
        dispersion: 1 / n₀, where n₀ is their number.
        family: the exponential family. By default it is that of the data.

    Example:
        >>> jb.posterior(likelihoods.Poisson([0, 6], exposure=2), dist.Conjugate(1, 0.5)).mean
        array([0.5, 2. ])
    """

    mean: jax.Array = events(0)  # a field here, where other distributions derive it
    dispersion: jax.Array
    family: ConjugateForm | None = static(None)

    centre_names: ClassVar[Names] = ("mean",)
    dispersion_names: ClassVar[Names] = ("dispersion",)

    documented = "dispersion family"

    def __init__(self, mean: ArrayLike, dispersion: ArrayLike, family: ConjugateForm | None = None) -> None:
        vars(self)["family"] = family
        self._store(mean=mean, dispersion=dispersion)

    def event_ndim_of(self, name: str) -> int:
        if name != "mean":
            return 0
        if self.family is not None:
            return self.family.event_ndim
        # Only the likelihood can tell a vector mean from a batch; until then accept either.
        mean, dispersion = np.shape(self.mean), np.shape(self.dispersion)
        return int(len(mean) > len(dispersion) > 0 and mean[-1] != dispersion[-1] != 1)

    def rules(self) -> list[Rule]:
        mean = (
            [finite("mean", self.mean)]
            if self.family is None
            else self.family.centre_rules("mean", self.mean)
        )
        return [*mean, non_negative("dispersion", self.dispersion)]

    def parameters(self) -> dict[str, Any]:
        return {"mean": self.mean, "dispersion": self.dispersion}

    @property
    def hyper(self) -> Hyper:
        """The centre and the dispersion of the family's own form of this prior."""
        return from_mean(self.mean, self.dispersion, self._family().extra_weight)

    @property
    def support(self) -> Support:
        return self._family().support

    @property
    def event_shape(self) -> tuple[int, ...]:
        return np.shape(self.mean)[np.ndim(self.mean) - self.event_ndim_of("mean") :]

    def _family(self) -> ConjugateForm:
        if self.family is None:
            raise ValueError("this Conjugate has no density: pass it a family, or use it as a prior")
        return self.family

    def _member(self) -> Distribution:
        return self._family().from_hyper(self.hyper)

    def _log_prob(self, value: jax.Array) -> jax.Array:
        return self._member().log_prob(value)

    def _cdf(self, value: jax.Array) -> jax.Array:
        return self._member().cdf(value)

    def _quantile(self, probability: jax.Array) -> jax.Array:
        return self._member().quantile(probability)

    def _ends(self) -> tuple[jax.Array | float, jax.Array | float]:
        return self._member()._ends()

    def _sample(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return self._member()._sample(key, shape)

    def _mean(self) -> jax.Array:
        return self.mean

    def _variance(self) -> jax.Array:
        return self._member().variance
