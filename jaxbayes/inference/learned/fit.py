"""`fit`, for priors that are learned from the data: mixtures with many weights."""

from typing import Any

import jax
import numpy as np

from jaxbayes import likelihoods
from jaxbayes.core import xp
from jaxbayes.core.layout import align
from jaxbayes.core.precision import epsilon
from jaxbayes.core.programs import to_host
from jaxbayes.core.records import is_traced
from jaxbayes.core.rules import enforce, within
from jaxbayes.core.status import Status, flag
from jaxbayes.distributions import AdaptiveShrinkage, Mixture, Nonparametric
from jaxbayes.distributions.layouts import Layout, SpikeAndSlab
from jaxbayes.families.likelihood import ExponentialLikelihood
from jaxbayes.inference.engines.choose import posterior_after_fit
from jaxbayes.inference.engines.posterior import Posterior
from jaxbayes.inference.evidence import fitted_rows
from jaxbayes.inference.learned.adaptive import fit_adaptive
from jaxbayes.inference.learned.estimates import RoughEstimates
from jaxbayes.inference.learned.extrapolation import Coverage
from jaxbayes.inference.learned.nonparametric import fit_weights
from jaxbayes.inference.learned.null_correlation import null_correlation
from jaxbayes.inference.learned.posterior import LearnedPosterior
from jaxbayes.inference.learned.slab import fit_slab
from jaxbayes.inference.learned.slab_posterior import average_slab
from jaxbayes.inference.learned.weights import MixtureSolution
from jaxbayes.inference.predictor import nan_if_invalid
from jaxbayes.inference.result import Fit
from jaxbayes.likelihoods import Likelihood
from jaxbayes.numerics.support import REAL


class LearnedFit(Fit):
    """A fitted `Mixture`."""

    prior: Mixture
    gap: jax.Array
    """No weights on these components raise the objective by more than this. NaN for a spike and slab."""

    documented = "gap"

    def posterior(self) -> Posterior:
        rates = {"conservative": self.conservative, "testing_prior": self.testing_prior}
        return posterior_after_fit(self.data, self.prior, self.status, LearnedPosterior, **rates)

    def _params(self) -> Any:
        return self.prior.parameters()

    def _standard_errors(self) -> Any:
        raise AttributeError(
            "a learned prior has no standard errors, as its weights lie on or near their bounds"
        )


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
        _require_suitable_options(data, layout)


def _require_suitable_options(data: Likelihood, layout: AdaptiveShrinkage) -> None:
    outcomes = data.event_shape
    if outcomes and (layout.fit_mode or layout.components != "normal"):
        name = "fit_mode is" if layout.fit_mode else f"{layout.components} components are"
        raise ValueError(f"{name} for scalar data")
    if layout.covariances is not None and layout.covariances.shape[2:] != outcomes:
        raise ValueError(f"covariances of shape {layout.covariances.shape} do not suit {outcomes} outcomes")
    if not outcomes and (layout.principal_components or layout.fit_correlation):
        name = "fit_correlation" if layout.fit_correlation else "principal_components"
        raise ValueError(f"{name} is for vectors")
    if outcomes and layout.principal_components > outcomes[0]:
        raise ValueError(
            f"principal_components must be at most the {outcomes[0]} outcomes, "
            f"but is {layout.principal_components}"
        )
    if layout.fit_correlation:
        assert isinstance(data, likelihoods.MultivariateNormal)
        data.require_uncorrelated()


def fit_learned(
    data: Likelihood, weights: jax.Array | None, layout: Layout | Mixture, method: str
) -> LearnedFit:
    """`fit`, for a layout or a mixture to reweight."""
    rows, size, invalid = fitted_rows(data.reduced(), weights)
    estimates, layout = RoughEstimates.of(rows.columns, rows.counts), to_host(layout)
    is_bayes, testing_prior, correlation = method == "bayes", None, None
    if isinstance(layout, AdaptiveShrinkage) and layout.fit_correlation:
        correlation = null_correlation(estimates, layout.mode, unbiased=is_bayes)
        data = data.with_noise_correlation(correlation)
        rows = rows.replace(columns=rows.columns.with_noise_correlation(correlation))
    # Error rates are bounded, unless the mixture is the user's or adaptive shrinkage passes its own tests.
    bounded: Any = not isinstance(layout, Mixture) and rows.columns.support == REAL
    if isinstance(layout, SpikeAndSlab):
        solution = (average_slab if is_bayes else fit_slab)(rows, estimates, layout)
    elif isinstance(layout, AdaptiveShrinkage):
        solution, testing_prior, bounded = fit_adaptive(rows, estimates, layout, is_bayes=is_bayes)
    else:
        solution = fit_weights(rows, estimates, layout, is_bayes=is_bayes)
    status = _status(solution, size, invalid)
    if not is_traced(status) and int(status) & Status.INVALID:
        raise ValueError("some row is impossible under every component of the prior; widen its grid")
    data, weights = align((data, weights), len(data.batch_shape))
    return LearnedFit.of(
        prior=nan_if_invalid(status, solution.prior),
        data=data,
        weights=weights,
        gradient_norm=solution.gradient_norm,
        status=status,
        method=method,
        gap=solution.gap,
        noise_correlation=correlation,
        coverage=xp.stop_gradient(Coverage(size, estimates.span())),
        conservative=xp.asarray(bounded, rows.dtype) if is_traced(bounded) or bounded else None,
        testing_prior=nan_if_invalid(status, testing_prior),
    )


def _status(solution: MixtureSolution, size: jax.Array, invalid: jax.Array) -> jax.Array:
    # Equal atoms differ from their mean by rounding.
    certain = solution.prior.sd <= 8 * epsilon(size) * abs(solution.prior.mean)
    status = (
        flag(~solution.converged, Status.NOT_CONVERGED)
        | flag(certain.all(), Status.BOUNDARY)
        | flag(size <= 1, Status.UNIDENTIFIED)
        | flag(size == 0, Status.NO_DATA)
    )
    return xp.where(invalid | ~solution.possible, np.int32(Status.INVALID), status)
