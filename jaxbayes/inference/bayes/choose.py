"""Which hierarchy suits a prior, and what stands in for the likelihood of many rows."""

from typing import Any

import jax
import numpy as np

from jaxbayes.core.records import is_traced
from jaxbayes.inference.bayes.conjugate import ConjugateHierarchy
from jaxbayes.inference.bayes.fit import BayesFit, accurate_grid, fit_bayes
from jaxbayes.inference.bayes.general import FreeHierarchy
from jaxbayes.inference.bayes.hierarchy import Hyperprior
from jaxbayes.inference.bayes.location import LocationHierarchy
from jaxbayes.inference.bayes.sparse import fit_sparse
from jaxbayes.inference.bayes.surrogate import Surrogate, follow
from jaxbayes.inference.marginal.conjugate import ConjugateParametrisation
from jaxbayes.inference.marginal.location import LocationParametrisation
from jaxbayes.inference.marginal.objective import Objective
from jaxbayes.inference.marginal.search import solve
from jaxbayes.likelihoods import Likelihood, Multinomial
lazy from jaxbayes.inference.bayes.dirichlet import DirichletHierarchy
lazy from jaxbayes.inference.bayes.vector_fit import fit_vector

_MOST_HYPERPARAMETERS = 3
_WORTH_A_SURROGATE = 512  # rows in a pass


def fit_two_stage(
    data: Likelihood, weights: jax.Array | None, objective: Objective[Any], hyperprior: Hyperprior
) -> BayesFit:
    """`fit` by `bayes`, over the hyperparameters of an objective for these data."""
    model = objective.parametrisation
    hyperprior = hyperprior.normalised()
    if isinstance(model, ConjugateParametrisation):
        if (
            isinstance(data, Multinomial)
            and not model.options.fixed_centre
            and model.fixed_dispersion is None
        ):
            return fit_vector(data, weights, DirichletHierarchy.of(objective, hyperprior))
        if data.event_shape and not model.options.fixed_centre:
            raise ValueError(
                "bayes cannot integrate over the mean of this vector; fix it, or fit with method='ml'"
            )
        return _fit_conjugate(data, weights, ConjugateHierarchy.of(objective, hyperprior))
    if isinstance(model, LocationParametrisation):
        if not model.free:
            raise ValueError("bayes needs a parameter that is not fixed; use method='ml'")
        return fit_sparse(data, weights, LocationHierarchy.of(objective, hyperprior))
    if (count := len(model.box.lower)) > _MOST_HYPERPARAMETERS:
        raise ValueError(
            f"bayes takes at most {_MOST_HYPERPARAMETERS} hyperparameters, but this prior has {count}; "
            "fix some, or fit with method='ml'"
        )
    if hyperprior.function is None:
        raise ValueError("this prior has no default hyperprior; pass a function that gives its log density")
    return fit_bayes(data, weights, FreeHierarchy(model, objective, hyperprior))


def _fit_conjugate(data: Likelihood, weights: jax.Array | None, model: ConjugateHierarchy) -> BayesFit:
    """Use a surrogate if it holds the posterior, which a strong hyperprior can pull away."""
    if (surrogate := _surrogate(model)) is not None:
        grid = accurate_grid(near := model.replace(likelihood=surrogate))
        outside = ~surrogate.covers(np.asarray(near.point(grid.inner, grid.nodes)))
        if np.exp(np.asarray(grid.log_weights)[outside]).sum() < 1e-7:
            return fit_bayes(data, weights, near, grid, model.likelihood)
    return fit_bayes(data, weights, model)


def _surrogate(model: ConjugateHierarchy) -> Surrogate | None:
    """For many concrete rows, if their likelihood has one peak and a polynomial can follow it."""
    objective, parametrisation = model.likelihood, model.parametrisation
    is_free = model.has_spread and not parametrisation.options.fixed_centre
    # It needs derivatives, which only Laplace's approximation has compiled already.
    is_few = objective.length <= _WORTH_A_SURROGATE * (1 if model.laplace else 4)
    if is_few or not is_free or is_traced(model) or parametrisation.status:
        return None
    found, margin = solve(objective)
    if margin < 0 or not found.converged:
        return None
    return follow(model, np.asarray(found.point))
