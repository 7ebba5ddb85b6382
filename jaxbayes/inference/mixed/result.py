"""A fitted mixed model, in the user's terms."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes import distributions
from jaxbayes.core import xp
from jaxbayes.core.precision import public
from jaxbayes.core.records import Node, describe, integers, is_traced, static
from jaxbayes.core.status import Status
from jaxbayes.inference.mixed.design import Layout
from jaxbayes.inference.mixed.drift import DriftSolution, solve
from jaxbayes.inference.mixed.elimination import Effects
from jaxbayes.inference.mixed.iterative import Errors
from jaxbayes.inference.mixed.likelihood import Solution
from jaxbayes.inference.mixed.maximum import Maximum
from jaxbayes.inference.mixed.moments import Moments
from jaxbayes.inference.mixed.paths import Paths
from jaxbayes.inference.mixed.pattern import Pattern
from jaxbayes.inference.mixed.predictor import MixedPredictor, level_effects
from jaxbayes.inference.mixed.problem import Problem
from jaxbayes.inference.mixed.responses import Response, outcomes_of
from jaxbayes.inference.mixed.search import needs_more_draws
from jaxbayes.numerics import covariance as cov
from jaxbayes.numerics.elementary import safe_sqrt
from jaxbayes.numerics.linear import diagonal, matvec
lazy from jaxbayes.inference.mixed.effects import EffectsPosterior

_DRAWS = 20_000
_STRICTER = 3  # a sum of effects is more sensitive to the draws than each is


class Marginals(NamedTuple):
    """The means and variances of some quantities, over all the nodes and with those on a last axis."""

    mean: jax.Array
    sd: jax.Array
    node_means: jax.Array
    node_sds: jax.Array

    @classmethod
    def of(
        cls, transform: np.ndarray, nodes: tuple[Any, Any], overall: tuple[Any, Any], kept: Any = True
    ) -> Marginals:
        """From means and covariance matrices in working coordinates."""
        turn: Any = transform.astype(overall[0].dtype)

        def users(mean: jax.Array, covariance: jax.Array) -> list[jax.Array]:
            variance = xp.sum(cov.product(turn, covariance) * turn, axis=-1) if len(turn) else mean
            return [xp.where(kept, x, 0) for x in (matvec(turn, mean), safe_sqrt(xp.maximum(variance, 0)))]

        return cls(*users(*overall), *(xp.moveaxis(x, 0, -1) for x in users(*nodes)))


class Working(NamedTuple):
    """What a fit keeps of rows that are not normal: their sites, as a response with weights."""

    response: jax.Array
    weights: jax.Array
    unit: jax.Array
    separated: jax.Array
    """How many rows the fixed terms separate."""
    is_at_limit: jax.Array
    """Whether a shape or a power is at an end of its range."""
    overdispersion: jax.Array
    """The ratio and its standard error."""
    skewness: Any
    """The skewness of each row's η, or None for Laplace's method."""


class MixedFit(Node):
    """What `fit` returns for a formula. Dicts are by factor.

    Attributes:
        data: the rows that were fitted.
        method: how they were fitted.
        status: the fit's `Status` flags.

    Example:
        >>> data, shops = likelihoods.Normal([1, 3, 5, 7, 9, 11], 1), {"shop": list("aabbcc")}
        >>> fitted = jb.fit(data, dist.Normal, formula="(1 | shop)", covariates=shops, method="reml")
        >>> (fitted.coefficients + fitted.effects["shop"].ravel()).round(1)
        array([2.1, 6. , 9.9])
    """

    data: Any
    status: jax.Array = integers()
    log_likelihood: jax.Array
    """At the maximum; restricted for `reml`, and for `bayes` restricted and at the posterior's mode."""
    sampling_error: Errors | None
    """The errors that the iterative solver's draws cause, or None for the exact solver."""
    weights: jax.Array
    """The weights of the nodes at which the variances were taken. A plug-in fit has one."""
    fixed: Marginals
    random: list[Marginals]
    moments: Moments
    node_covariances: Effects
    """Each factor's covariance matrix at each node, and last a drift's correlation."""
    node_priors: Effects
    """The covariances in working coordinates."""
    node_noise: jax.Array
    maximum: Maximum
    working: Working | None
    response: Response | None = static()
    """None for normal rows."""
    pattern: Pattern = static()
    method: str = static()
    fit_noise: bool = static()

    documented = (
        "coefficient_names coefficient_posterior coefficients covariances data effect_sds effects levels "
        "half_life log_likelihood method overdispersion parameters posterior predict predictor residual_sd "
        "sampling_error standard_errors status terms"
    )

    @classmethod
    def of(
        cls,
        data: Any,
        solution: Solution,
        method: str,
        status: jax.Array,
        log_likelihood: jax.Array,
        weights: jax.Array,
        nodes: Moments,
        maximum: Maximum,
        response: Response | None = None,
        working: Working | None = None,
    ) -> MixedFit:
        """From the moments at each node."""
        is_invalid = xp.any(data.invalid) | ~xp.isfinite(log_likelihood)
        if xp.any_jax([is_invalid]):
            nodes = jax.tree.map(lambda x: xp.where(is_invalid, np.nan, x), nodes)
        problem, mean = solution.problem, nodes.averaged(weights)
        layout, random, covariances = problem.pattern.design.layout, [], list(nodes.priors)
        for k, factor in enumerate(layout.random):
            covariances[k] = cov.sandwich(xp.asarray(factor.basis.transform, weights.dtype), nodes.priors[k])
            each, overall = ((x.means[k], x.variances[k]) for x in (nodes, mean))
            has_variance = diagonal(covariances[k][0]) != 0
            random.append(Marginals.of(factor.basis.transform, each, overall, kept=has_variance))
        return cls(
            data=data,
            status=xp.where(is_invalid, np.int32(Status.INVALID), status),
            log_likelihood=xp.where(is_invalid, np.nan, log_likelihood),
            sampling_error=solution.sampling_error,
            weights=weights,
            fixed=Marginals.of(layout.fixed.transform, nodes[:2], mean[:2]),
            random=random,
            moments=mean,
            node_covariances=covariances,
            node_priors=nodes.priors,
            node_noise=nodes.noise,
            maximum=maximum,
            working=working,
            response=response,
            pattern=problem.pattern,
            method=method,
            fit_noise=problem.fit_noise,
        )

    @property
    def layout(self) -> Layout:
        """How columns become the design."""
        return self.pattern.design.layout

    @property
    def coefficient_names(self) -> list[str]:
        """The coefficients' names, as R gives them."""
        return list(self.layout.fixed.names)

    @property
    def coefficients(self) -> jax.Array:
        """The coefficients of the fixed terms."""
        return self.fixed.mean

    @property
    def standard_errors(self) -> dict[str, jax.Array]:
        """The standard errors, under the key `coefficients`. For `bayes` they are posterior sds."""
        return {"coefficients": self.fixed.sd}

    @property
    def covariances(self) -> dict[str, jax.Array]:
        """Each factor's covariance matrix, with a row for each of its `terms`. For `bayes`, its mean."""
        weights = self.weights[..., None, None]
        return self._by_factor([(weights * x).sum(axis=-3) for x in self.node_covariances])

    @property
    def residual_sd(self) -> jax.Array:
        """The sd of the noise in a row whose se, or weight, is 1. With known errors it is 1."""
        return xp.sqrt(self.moments.noise)

    @property
    def parameters(self) -> dict[str, jax.Array]:
        """Any fitted `shape`, `dispersion` and `power`, and a drift's `correlation`."""
        found = {"correlation": self.moments.priors[-1][..., 0, 0][()]} if self.layout.drift else {}
        if self.response and self.working:
            found |= self.response.parameters(self.moments.coordinates, self.working.unit)
        return found

    @property
    def half_life(self) -> jax.Array:
        """The number of periods in which the drift's correlation falls to a half."""
        if not self.pattern.histories:
            raise ValueError("only a formula with the term ar1(period | group) has a half-life")
        return self.pattern.histories.half_life(self.parameters["correlation"])

    @property
    def overdispersion(self) -> jax.Array:
        """The rows' variance about their leave-one-out predictions, over what the model expects."""
        if not self.working:
            raise ValueError("normal rows have a residual_sd in place of an overdispersion")
        return self.working.overdispersion[..., 0]

    @property
    def effects(self) -> dict[str, jax.Array]:
        """Posterior means, of shape (levels, terms)."""
        return self._by_factor([x.mean for x in self.random])

    @property
    def effect_sds(self) -> dict[str, jax.Array]:
        """The effects' posterior sds, which include the error of the coefficients."""
        return self._by_factor([x.sd for x in self.random])

    @property
    def levels(self) -> dict[str, list[str]]:
        """Each factor's labels. A drift has `group:period` for each period with rows, and for the next."""
        found = [factor.labels for factor in self.layout.random]
        if histories := self.pattern.histories:
            groups, periods = (x[histories.in_order].tolist() for x in (histories.groups, histories.periods))
            cells = zip(groups, periods, strict=True)
            found[-1] = [f"{found[-1][group]}:{period:.15g}" for group, period in cells]
        return self._by_factor(found)

    @property
    def terms(self) -> dict[str, list[str]]:
        """The names of each factor's effects."""
        return self._by_factor([list(factor.basis.names) for factor in self.layout.random])

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of a batch of fits."""
        return np.shape(self.status)

    def posterior(self, factor: str | None = None) -> EffectsPosterior:
        """The posterior of a factor's effects, of shape (levels, terms). A sole factor needs no name."""
        k = self.place_of(factor)
        return EffectsPosterior(self.distribution_of(self.random[k], 2), self, k)

    def place_of(self, factor: str | None) -> int:
        """A factor's place in the layout."""
        known = self._by_factor(list(range(len(self.random))))
        if factor not in known and (factor is not None or len(known) > 1):
            raise ValueError(f"name one of the factors {', '.join(known)}; got {factor!r}")
        return known[factor] if factor else 0

    @property
    def coefficient_posterior(self) -> distributions.Distribution:
        """The coefficients' marginal posteriors, which give intervals."""
        return self.distribution_of(self.fixed, 1)

    @functools.cached_property
    def predictor(self) -> MixedPredictor:
        """What new rows need, and exactly what is saved."""
        return public(_predictor_of)(self.concrete())

    def concrete(self) -> MixedFit:
        """This fit on the host, where its equations can be solved again. Raises for a trace or a batch."""
        if is_traced(self) or self.batch_shape:
            raise ValueError("this needs one concrete fit; take it from a batch with jax.tree.map")
        return jax.tree.map(np.asarray, self)

    def problem(self) -> Problem:
        """The normal problem of the rows, or of their sites."""
        if not self.working:
            return Problem.of_normal(self.pattern, self.data, self.method != "ml", self.fit_noise)
        problem = Problem.of(self.pattern, *self.working[:2], self.method == "bayes", False)
        return dataclasses.replace(problem, units=self.maximum.units)

    def predict(self, covariates: Any) -> Any:
        """The expected response of rows with these columns. An unseen level gets its factor's prior."""
        return self.predictor.predict(covariates)

    def own_estimates(self, factor: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The `raw`, `weight` and `credibility` of a factor's effects."""
        k = self.place_of(factor)
        return self.maximum.own_estimates(k, self.layout.random[k].basis.transform)

    def variance_draws(self) -> tuple[np.ndarray, dict[str, np.ndarray], np.ndarray, np.ndarray]:
        """Weights, with each factor's covariances, the residual variance and a drift's correlation.

        A large design has too few nodes for quantiles, so its draws are from Laplace's approximation.
        """
        weights, draws, noise = jax.device_get((self.weights, self.node_covariances, self.node_noise))
        last = draws[-1]
        if self.method == "bayes" and (self.is_normal or not self.pattern.is_cheap):
            normals = np.random.default_rng(0).normal(size=(_DRAWS, 1 + len(self.maximum.point)))
            ratios, logs = self.maximum.laplace_draws(self.layout, normals[:, 1:])
            logs = np.where(self.fit_noise, logs + np.sqrt(2 / np.sum(self.data.usable)) * normals[:, 0], 0)
            weights, noise = np.full(_DRAWS, 1 / _DRAWS), float(self.moments.noise) * np.exp(logs)
            draws, last = [noise[:, None, None] * x for x in ratios], ratios[-1]
        return weights, self._by_factor(draws), noise, last[:, 0, 0]

    def __repr__(self) -> str:
        readable = not is_traced(self) and not self.batch_shape
        named = dict(zip(self.coefficient_names, xp.moveaxis(self.coefficients, -1, 0), strict=True))
        shown = {"formula": repr(self.layout.formula.text), "coefficients": describe("", named)}
        shown["covariances"] = describe("", self.covariances)
        noise = {} if self.response else {"residual_sd": self.residual_sd}
        status = Status(int(self.status)).words if readable else self.status
        rest = noise | self.parameters | {"method": self.method, "status": status}
        return describe("MixedFit", shown | rest)

    def _by_factor[T](self, values: list[T]) -> dict[str, T]:
        """In the formula's order, with a drift last."""
        found = {factor.name: x for factor, x in zip(self.layout.random, values, strict=False)}
        names = [*(block.name for block in self.layout.formula.blocks), *found]
        return {name: found[name] for name in names if name in found}

    @property
    def is_normal(self) -> bool:
        """Whether posteriors count as normal: for a plug-in fit, or one with only narrow axes."""
        return self.weights.shape[-1] <= self.maximum.point.shape[-1] + self.fit_noise + 1

    def distribution_of(self, marginals: Marginals, ndim: int) -> distributions.Distribution:
        """A normal, or a mixture of one for each node, of quantities with this many axes."""
        if self.is_normal:
            return distributions.Normal.unchecked(loc=marginals.mean, scale=marginals.sd)
        components = distributions.Normal.unchecked(loc=marginals.node_means, scale=marginals.node_sds)
        return distributions.Mixture.unchecked(
            weights=self.weights[(..., *[None] * ndim, slice(None))], components=components
        )


def _predictor_of(fit: MixedFit) -> MixedPredictor:
    problem, design = fit.problem(), fit.pattern.design
    while needs_more_draws(problem, solution := solve(problem, fit.maximum.covariances), _STRICTER):
        pass
    effects, ties = level_effects(solution, fit.moments)
    predictor = MixedPredictor(
        fit.layout,
        fit.method,
        int(fit.status),
        np.asarray(fit.moments.coefficients),
        np.asarray(fit.moments.coefficient_covariance),
        float(fit.moments.noise) if fit.fit_noise else None,
        effects,
        ties,
        Paths.of(solution, fit.moments) if isinstance(solution, DriftSolution) else None,
        fit.response,
        {name: float(x) for name, x in fit.parameters.items()},
    )
    if not (fit.working and fit.response):
        return predictor
    if fit.working.skewness is not None:
        predictor = predictor.skewed(fit.pattern, fit.working.skewness, fit.working.weights > 0)
    balance = predictor.expected(design).balance(outcomes_of(fit.data, fit.response, design.complete))
    return dataclasses.replace(predictor, balance=balance)
