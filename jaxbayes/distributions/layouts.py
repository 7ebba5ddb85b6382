"""Priors that are learned from the data. Each only tells `fit` how to lay out a `Mixture`."""

from typing import ClassVar

import jax
import numpy as np

from jaxbayes.core.precision import ArrayLike, as_array
from jaxbayes.core.records import Node, is_traced, map_numbers, static
from jaxbayes.core.rules import Rule, enforce, finite, non_negative, positive
from jaxbayes.distributions.exponential_tails import Laplace
from jaxbayes.distributions.location_scale import LocationScale
from jaxbayes.distributions.multivariate_normal import covariance_rules
from jaxbayes.distributions.normal import Normal

MAX_COMPONENTS = 2048
_COMPONENTS = ("normal", "uniform", "half-uniform")


class Layout(Node):
    """A family of mixtures. Pass `fit` the class, or an instance with options."""

    def _store(self, name: str, value: ArrayLike | None, ndim: int) -> None:
        array = vars(self)[name] = None if value is None else as_array(value)
        if array is not None and (np.ndim(array) != ndim or not np.size(array)):
            kind = {0: "one number", 1: "a list of numbers", 3: "a list of matrices"}[ndim]
            raise ValueError(f"{name} must be {kind}, but has shape {np.shape(array)}")

    def _check(self) -> None:
        if not is_traced(self):
            enforce(*map_numbers(lambda x, _: np.asarray(x, float), self)._rules())

    def _rules(self) -> list[Rule]:
        raise NotImplementedError


class AdaptiveShrinkage(Layout):
    """A point mass and normals of many scales, all at one mode. For vectors, of many covariances too.

    Args:
        scales: the normals' standard deviations, or how far the uniforms reach from the mode. By default
            they rise by factors of √2, from a tenth of the least standard error to twice the largest effect.
        components: `normal`; `uniform`, which gives any symmetric prior with one mode; or `half-uniform`,
            which lie on either side of the mode, and so let the prior be skewed.
        null_penalty: this many imaginary rows are known to be null, which keeps error rates
            conservative. 0 gives plain maximum likelihood.
        mode: where the point mass is.
        fit_mode: estimate the mode instead.
        covariances: for vectors, more patterns of effects. They may be singular, and each is
            scaled to a largest variance of one.
        canonical: whether to include the usual patterns: independent effects, an effect on each
            outcome alone, equal effects, and correlations of 0.25, 0.5 and 0.75.
        principal_components: for vectors, learn more patterns: this many principal components of the
            rows with clear effects, and their sum, each refined by extreme deconvolution.
        fit_correlation: for vectors with uncorrelated errors as given, estimate one correlation matrix
            for the errors from the rows that look null.

    Example:
        >>> data = likelihoods.Normal([0.1, -0.4, 0.3, 0.0, 6.0], se=1)
        >>> jb.fit(data, dist.AdaptiveShrinkage(scales=[1, 5]), method="ml").posterior().lfsr.round(2)
        array([0.99, 0.99, 0.99, 0.99, 0.  ])
    """

    scales: jax.Array | None
    null_penalty: jax.Array
    mode: jax.Array
    covariances: jax.Array | None
    fit_mode: bool = static()
    canonical: bool = static()
    components: str = static()
    principal_components: int = static()
    fit_correlation: bool = static()

    documented = (
        "canonical components covariances fit_correlation fit_mode mode null_penalty principal_components "
        "scales"
    )

    def __init__(
        self,
        scales: ArrayLike | None = None,
        *,
        components: str = "normal",
        null_penalty: ArrayLike = 9.0,
        mode: ArrayLike = 0.0,
        fit_mode: bool = False,
        covariances: ArrayLike | None = None,
        canonical: bool = True,
        principal_components: int = 0,
        fit_correlation: bool = False,
    ) -> None:
        if not isinstance(components, str) or components not in _COMPONENTS:
            raise ValueError(f"components must be one of {', '.join(_COMPONENTS)}, but got {components!r}")
        if not isinstance(principal_components, int | np.integer) or principal_components < 0:
            raise ValueError(f"principal_components must be a count, but got {principal_components!r}")
        vars(self).update(fit_mode=fit_mode, canonical=canonical, components=components)
        vars(self).update(principal_components=int(principal_components), fit_correlation=fit_correlation)
        self._store("scales", scales, 1)
        self._store("null_penalty", null_penalty, 0)
        self._store("mode", mode, 0)
        self._store("covariances", covariances, 3)
        if covariances is None and not (canonical or principal_components):
            raise ValueError("without the canonical covariances, some must be given or learned")
        if self.covariances is not None and self.covariances.shape[1] != self.covariances.shape[2]:
            raise ValueError(f"covariances must be square, but have shape {self.covariances.shape}")
        self._check()

    def _rules(self) -> list[Rule]:
        rules = [non_negative("null_penalty", self.null_penalty), finite("mode", self.mode)]
        if self.scales is not None:
            rules.append(positive("scales", self.scales))
        if self.covariances is not None:
            largest = self.covariances.max(axis=(1, 2))
            rules += [
                finite("covariances", self.covariances),
                *covariance_rules(self.covariances, "covariances"),
            ]
            rules.append(Rule("covariances", "not be all zero", largest, largest == 0))
        return rules


class Nonparametric(Layout):
    """Any distribution on a grid: the nonparametric maximum likelihood estimate.

    Args:
        grid: the values that the parameter can take. By default they follow the data.
        size: how many values an automatic grid has.

    Example:
        >>> data = likelihoods.Normal([-1, 0, 1, 10], se=1)
        >>> jb.fit(data, dist.Nonparametric(grid=[0, 10]), method="ml").prior.weights.round(2)
        array([0.75, 0.25])
    """

    grid: jax.Array | None
    size: int = static()

    documented = "grid size"

    def __init__(self, grid: ArrayLike | None = None, *, size: int = 200) -> None:
        if not isinstance(size, int | np.integer) or not 2 <= size <= MAX_COMPONENTS:
            raise ValueError(f"size must be a whole number from 2 to {MAX_COMPONENTS}, but got {size!r}")
        vars(self)["size"] = int(size)
        self._store("grid", grid, 1)
        self._check()

    def _rules(self) -> list[Rule]:
        return [] if self.grid is None else [finite("grid", self.grid)]


class SpikeAndSlab(Layout):
    """A point mass, and a slab around it whose weight and scale are fitted.

    Args:
        mode: where both are centred.
        fit_mode: estimate the mode instead.
    """

    mode: jax.Array
    fit_mode: bool = static()

    slab: ClassVar[type[LocationScale]]

    documented = "fit_mode mode"

    def __init__(self, *, mode: ArrayLike = 0.0, fit_mode: bool = False) -> None:
        vars(self)["fit_mode"] = fit_mode
        self._store("mode", mode, 0)
        self._check()

    def _rules(self) -> list[Rule]:
        return [finite("mode", self.mode)]


class PointNormal(SpikeAndSlab, init=False):
    """A point mass and a normal, whose weight and scale `fit` estimates.

    Args:
        mode: where the point mass is, and the normal's mean.
        fit_mode: estimate the mode instead.

    Example:
        >>> data = likelihoods.Normal([0.1, -0.4, 0.3, 0.0, 6.0], se=1)
        >>> jb.fit(data, dist.PointNormal, method="ml").posterior().mean.round(1)
        array([ 0. , -0. ,  0. ,  0. ,  5.8])
    """

    slab = Normal


class PointLaplace(SpikeAndSlab, init=False):
    """A point mass and a Laplace, whose weight and scale `fit` estimates.

    Args:
        mode: where the point mass is, and the Laplace's mean.
        fit_mode: estimate the mode instead.

    Example:
        >>> data = likelihoods.Normal([0.1, -0.4, 0.3, 0.0, 6.0], se=1)
        >>> jb.fit(data, dist.PointLaplace, method="ml").posterior().mean.round(1)
        array([ 0. , -0. ,  0. ,  0. ,  5.8])
    """

    slab = Laplace
