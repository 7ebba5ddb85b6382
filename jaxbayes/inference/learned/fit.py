"""`fit`, for priors that are learned from the data: mixtures with many weights."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import likelihoods
from jaxbayes.core.layout import align
from jaxbayes.core.precision import epsilon
from jaxbayes.core.programs import jit
from jaxbayes.core.records import is_traced
from jaxbayes.core.rules import enforce, within
from jaxbayes.core.status import Status, flag
from jaxbayes.distributions import AdaptiveShrinkage, Mixture, Nonparametric, PointMass
from jaxbayes.distributions.layouts import MAX_COMPONENTS, Layout, SpikeAndSlab
from jaxbayes.families.likelihood import ExponentialLikelihood
from jaxbayes.inference.engines.choose import posterior_after_fit
from jaxbayes.inference.engines.posterior import Posterior
from jaxbayes.inference.evidence import census
from jaxbayes.inference.learned import grids
from jaxbayes.inference.learned.error_rates import LearnedPosterior, lacks_fit
from jaxbayes.inference.learned.extrapolation import Coverage
from jaxbayes.inference.learned.slab import fit_slab
from jaxbayes.inference.learned.weights import Rows, Solution, fit_weights, scale_mixture, with_best_mode
from jaxbayes.inference.predictor import nan_if_invalid
from jaxbayes.inference.result import Fit
from jaxbayes.likelihoods import Likelihood
from jaxbayes.numerics.support import REAL


class LearnedFit(Fit):
    """A fitted `Mixture`."""

    prior: Mixture
    gap: jax.Array
    """No weights on these components raise the objective by more than this. NaN for a spike and slab."""

    def posterior(self) -> Posterior:
        return posterior_after_fit(
            self.data, self.prior, self.status, LearnedPosterior, conservative=self.conservative
        )

    def _params(self) -> Any:
        return self.prior.parameters()

    def _standard_errors(self) -> Any:
        raise AttributeError("a learned prior has no standard errors, as its weights lie on their bounds")


def require_suitable(data: Likelihood, layout: Layout | Mixture) -> None:
    """Raise unless this prior can be learned from such data."""
    names = type(layout).__name__, type(data).__name__
    vectors = isinstance(data, likelihoods.MultivariateNormal)
    if isinstance(layout, Mixture):
        if layout.batch_shape:
            raise ValueError(f"fit takes one mixture for all rows, but got a batch of {layout.batch_shape}")
    elif data.event_shape and not (vectors and isinstance(layout, AdaptiveShrinkage)):
        raise ValueError("{} is not a prior for the vectors of {} data".format(*names))
    elif isinstance(layout, Nonparametric) and layout.grid is not None:
        enforce(within("grid", layout.grid, data.support))
    elif not isinstance(layout, Nonparametric) and data.support != REAL:
        raise ValueError("{} needs a parameter on the whole line, unlike that of {} data".format(*names))
    elif not isinstance(data, ExponentialLikelihood | likelihoods.Location | likelihoods.MultivariateNormal):
        raise ValueError(f"there is no automatic grid for {names[1]} data; use Nonparametric(grid)")
    if isinstance(layout, AdaptiveShrinkage):
        if vectors and layout.fit_mode:
            raise ValueError("fit_mode is for scalar data")
        if layout.covariances is not None and layout.covariances.shape[2:] != data.event_shape:
            raise ValueError(
                f"covariances of shape {layout.covariances.shape} do not suit {data.event_shape} outcomes"
            )


def fit_learned(data: Likelihood, weights: jax.Array | None, layout: Layout | Mixture) -> LearnedFit:
    """`fit`, for a layout or a mixture to reweight."""
    rows, traced = _rows(data, weights), is_traced((data, weights, layout))
    if isinstance(layout, SpikeAndSlab):
        solution = fit_slab(rows, layout, traced)
    else:
        start, penalty = _lay_out(rows, layout)
        if start.size > MAX_COMPONENTS:
            raise ValueError(
                f"fit takes at most {MAX_COMPONENTS} components, but got {start.size}; use a smaller grid"
            )
        solution = fit_weights(rows, start, penalty, traced)
    prior, status, coverage = _conclude(data, weights, rows, solution)
    if not is_traced(status) and int(status) & Status.INVALID:
        raise ValueError("some row is impossible under every component of the prior; widen its grid")
    data, weights = align((data, weights), len(data.batch_shape))
    return LearnedFit.of(
        prior=prior,
        data=data,
        weights=weights,
        gradient_norm=solution.gradient_norm,
        status=status,
        method="ml",
        gap=solution.gap,
        coverage=coverage,
        conservative=_needs_bounds(rows, layout, prior),
    )


def _needs_bounds(rows: Rows, layout: Layout | Mixture, prior: Mixture) -> jax.Array | None:
    """Only adaptive shrinkage about a given mode has a free shape and a penalty in favour of zero."""
    if isinstance(layout, Mixture) or rows.data.support != REAL:
        return None
    if isinstance(layout, AdaptiveShrinkage) and not layout.fit_mode:
        verdict = lacks_fit(rows, prior)
        return verdict if is_traced(verdict) or verdict else None
    return np.ones((), rows.counts.dtype)  # type: ignore[return-value]


@jit
def _rows(data: Likelihood, weights: jax.Array | None) -> Rows:
    return Rows.of(data.reduced(), weights)


def _lay_out(rows: Rows, layout: Layout | Mixture) -> tuple[Mixture, Any]:
    """The mixture to start from, and the penalty in favour of its first component."""
    none = np.zeros((), rows.counts.dtype)
    if isinstance(layout, Mixture):
        # A weight of zero is only a start, which may leave some row with no likelihood at all.
        return layout.replace(weights=layout.weights + layout.weights.mean() / 10), none
    if isinstance(layout, Nonparametric):
        components = _grid(rows, layout)
        return Mixture.unchecked(
            weights=np.ones(components.batch_shape, none.dtype), components=components
        ), none
    assert isinstance(layout, AdaptiveShrinkage)
    mode, ends, count = _survey_scales(rows, layout)
    size = (
        len(layout.scales)
        if layout.scales is not None
        else grids.MAX_SCALES
        if is_traced(count)
        else int(count)
    )
    start = scale_mixture(layout, mode, ends, size, rows.data.event_shape)
    if layout.fit_mode:
        start = with_best_mode(rows, start, layout.null_penalty)
    return start, layout.null_penalty


def _grid(rows: Rows, layout: Nonparametric) -> Any:
    if layout.grid is not None:
        return PointMass.unchecked(loc=layout.grid)
    points, coarse, kernels = _survey_grid(rows, layout)
    return kernels if is_traced(coarse) or coarse else PointMass.unchecked(loc=points)


@jit
def _survey_grid(rows: Rows, layout: Nonparametric) -> tuple[jax.Array, jax.Array, Any]:
    points, spacing = rows.estimates.binned(rows.counts)[0].grid(layout.size, rows.data.support.middle)
    return points, spacing.any(), grids.kernels(rows.data, points, spacing)


@jit
def _survey_scales(rows: Rows, layout: AdaptiveShrinkage) -> tuple[jax.Array, Any, jax.Array]:
    mode, ends = rows.mode_and_scales(layout)
    return mode, ends, grids.scale_count(*ends)


@jit
def _conclude(
    data: Likelihood, weights: jax.Array | None, rows: Rows, solution: Solution
) -> tuple[Mixture, jax.Array, Coverage]:
    size, invalid = census(data, weights)
    prior = solution.prior
    certain = prior.sd <= 8 * epsilon(size) * abs(
        prior.mean
    )  # equal atoms differ from their mean by rounding
    status = (
        flag(~solution.converged, Status.NOT_CONVERGED)
        | flag(certain.all(), Status.BOUNDARY)
        | flag(size <= 1, Status.UNIDENTIFIED)
        | flag(size == 0, Status.NO_DATA)
    )
    status = jnp.where(invalid | ~solution.possible, jnp.int32(Status.INVALID), status)
    coverage = jax.lax.stop_gradient(Coverage(size, rows.estimates.span()))
    return nan_if_invalid(status, prior), status, coverage
