"""The posterior moments of the coefficients and the effects."""

from typing import NamedTuple

import jax

from jaxbayes.core import xp
from jaxbayes.inference.mixed.drift import DriftSolution
from jaxbayes.inference.mixed.elimination import Effects
from jaxbayes.inference.mixed.likelihood import Fitted, Solution
from jaxbayes.numerics import covariance as cov
from jaxbayes.numerics.linear import matmul, matvec


class Moments(NamedTuple):
    """The normal posterior at one value of the variances, in the design's working coordinates.

    A drift follows the factors, with a level for each cell. It has no `crosses`, and its correlation
    ends `priors`.
    """

    coefficients: jax.Array
    coefficient_covariance: jax.Array
    means: Effects
    variances: Effects
    """Each level's covariance matrix, with the error of the coefficients."""
    crosses: Effects
    """Each level's covariances with the coefficients."""
    priors: Effects
    """Each factor's covariance matrix."""
    noise: jax.Array
    coordinates: jax.Array
    """The coordinates of the response's own parameters, such as a shape."""

    @classmethod
    def of(
        cls,
        solution: Solution,
        noise: jax.Array,
        coordinates: jax.Array | None = None,
        shift: Fitted | None = None,
    ) -> Moments:
        """The moments at this residual variance. A `shift` is subtracted from the effects' means."""
        error, means, variances, crosses, priors = noise * solution.coefficient_covariance, [], [], [], []
        for k, root in enumerate(solution.scaled_roots):
            loadings = cov.product(root, solution.loadings[k])
            means.append(cov.product(root, solution.effects[k] - (shift.effects[k] if shift else 0))[..., 0])
            crosses.append(cross := -matmul(loadings, error))
            own = noise * cov.sandwich(root, solution.variances[k])
            variances.append(own - matvec(loadings[:, None], cross))
        priors = [
            noise * unit**2 * x for unit, x in zip(solution.problem.units, solution.covariances, strict=False)
        ]
        if isinstance(solution, DriftSolution):
            (mean, variance), order = solution.drift_moments(), solution.histories.in_order
            means.append((mean - (shift.drift[0] if shift else 0))[order, None])
            variances.append(noise * variance[order, None, None])
            priors.append(solution.covariances[-1])
        coordinates = solution.shift[:0] if coordinates is None else coordinates
        return cls(solution.coefficients, error, means, variances, crosses, priors, noise, coordinates)

    def averaged(self, weights: jax.Array) -> Moments:
        """The moments of a mixture, whose nodes lie on the first axis."""

        def average(values: jax.Array) -> jax.Array:
            return matmul(weights, values.reshape(len(weights), values[0].size)).reshape(values.shape[1:])

        mean = jax.tree.map(average, self)
        shifts = self.coefficients - mean.coefficients
        moves = [nodes - x for nodes, x in zip(self.means, mean.means, strict=True)]
        return mean._replace(
            coefficient_covariance=mean.coefficient_covariance + average(cov.outer(shifts)),
            variances=[x + average(cov.outer(move)) for x, move in zip(mean.variances, moves, strict=True)],
            crosses=[
                x + xp.einsum("n,nlq,np->lqp", weights, move, shifts)
                for x, move in zip(mean.crosses, moves, strict=False)
            ],
        )
