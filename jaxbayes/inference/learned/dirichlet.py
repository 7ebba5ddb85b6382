"""The Dirichlet priors on a mixture's weights.

Given the rows' components, E[wₖ] = (αₖ + nₖ) / (Σα + n). The weights that maximise the log likelihood plus
Σ αₖ log wₖ solve this equation with the expected nₖ, and stand for the posterior mean. A mixture is linear in
its weights, so that mean is all that a row's posterior needs.
"""

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.distributions import Mixture, Uniform
from jaxbayes.numerics.elementary import ratio

_EVEN_TOTAL = 8.0
_NULL, _SCALES_TOTAL = 0.2, 3.0


def even_concentration(components: int) -> float:
    """1 each, which is the uniform prior, or less where there are more than 8 components."""
    return min(1.0, _EVEN_TOTAL / components)


def scale_concentrations(start: Mixture, typical: jax.Array, favoured: np.ndarray) -> jax.Array:
    """For adaptive shrinkage: a little on the point mass, and the rest on the `favoured` components in use.

    These share it as u / (1 + u)², where u is the mean square of a component over (typical / 2)².
    Uniforms have no tails, so they get half as much again, at sizes half as large again.
    """
    parts, count = start.components, start.size
    squares = (parts.variance + (parts.mean - parts.mean[:1]) ** 2).reshape(count, -1).max(axis=1)
    more = 1.5 if isinstance(parts, Uniform) else 1
    ratios = squares / (more * typical / 2) ** 2
    shares = xp.where(favoured & (start.weights > 0), uniform_shrinkage(ratios), 0)
    total = _SCALES_TOTAL * (2 if start.event_shape else more)  # a vector's other patterns compete for rows
    return xp.where(np.arange(count) == 0, _NULL, total * ratio(shares, shares.sum(), 0))


def uniform_shrinkage(variance: jax.Array) -> jax.Array:
    """The density of log u, if 1 / (1 + u) is uniform."""
    return variance / (1 + variance) / (1 + variance)
