"""What a fit minimises: a parametrisation of the prior, summed over rows."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.blocks import block_size, map_blocks
from jaxbayes.core.records import Node, integers, on_host, static
from jaxbayes.core.rows import Kernel, Rows
from jaxbayes.distributions import Distribution
from jaxbayes.inference.evidence import fitted_rows, frequencies, log_likelihood
from jaxbayes.likelihoods import Likelihood
from jaxbayes.numerics import newton


class Parametrisation(Node):
    """Unit-free coordinates for a prior, and the log likelihood of rows in them.

    A subclass says what the `prior` at a point is. By default the derivatives are JAX's.
    """

    size: jax.Array
    """The number of rows, or 1 if there are none."""
    box: newton.Box
    starts: jax.Array
    """Points to set out from."""
    top: jax.Array | None
    """If the last coordinate u measures the prior's spread from none at 0: where a scan for maxima ends."""
    status: jax.Array = integers()
    """What the data alone say about the fit."""
    per_row: bool = static()
    """Whether the prior differs from row to row in a way that cannot be cut into blocks."""

    patience: ClassVar[int] = 0
    """How many steps the other coordinates may take before a scan sets off."""
    least_sample: ClassVar[int] = 2**12
    """The fewest rows worth searching in place of all."""
    costly_hessian: ClassVar[bool] = False
    """Whether the steps on all the rows had better be quasi-Newton ones, from the Hessian of a sample."""

    def prior(self, point: jax.Array) -> Distribution:
        """The prior at a point."""
        raise NotImplementedError

    def noise_scale(self, point: jax.Array) -> jax.Array | None:
        """The scale of the noise, if it is being fitted too."""
        return None

    def parameters(self, point: jax.Array) -> Any:
        """What to report, with standard errors."""
        return self.prior(point).parameters()

    def status_at(self, point: jax.Array) -> jax.Array:
        """The status of a fit that ends at this point."""
        return self.status

    def settled(self, rows: Objective, found: newton.Minimum) -> jax.Array:
        """The point to report for a minimum."""
        return found.point

    def restart(self, point: jax.Array) -> jax.Array:
        """Where to start on all the rows, given a sample's minimum."""
        return point

    def rows(self, data: Likelihood, weights: jax.Array | None, design: jax.Array | None = None) -> Rows:
        """The rows, as the kernels take them."""
        return (
            UnsplitRows(data, frequencies(data, weights)) if self.per_row else fitted_rows(data, weights)[0]
        )

    def condense(self, rows: Rows) -> list[Rows]:
        """Sets of rows with the same sum, up to a constant, that are quicker to add up."""
        return [rows]

    def block_log_likelihood(self, data: Any, counts: jax.Array, point: jax.Array) -> jax.Array:
        """The log marginal likelihood of a block of rows."""
        return log_likelihood(data, counts, self.prior(point))

    def log_likelihood(self, rows: Objective, point: jax.Array) -> jax.Array:
        """The log marginal likelihood, or that less a constant."""
        return rows.sum(_block_value, self, point, compiled=True)

    def expand(self, rows: Objective, point: jax.Array) -> newton.Expansion:
        """`log_likelihood` with its derivatives. The Hessian need only be good enough to steer by."""
        return rows.sum(_block_expansion, self, point, compiled=True)

    def gradient(self, rows: Objective, point: jax.Array) -> tuple[jax.Array, jax.Array]:
        """`log_likelihood` and its gradient."""
        return rows.sum(_block_gradient, self, point, compiled=True)

    def information(self, rows: Objective, point: jax.Array) -> jax.Array:
        """The observed information."""
        return -self.expand(rows, point).hessian

    def mean_covariance(self, rows: Objective, point: jax.Array) -> jax.Array | None:
        """The error matrix of a normal prior's mean, with its spread taken as known."""
        return None


def _block_value(columns: Any, counts: jax.Array, model: Parametrisation, point: jax.Array) -> jax.Array:
    return model.block_log_likelihood(columns, counts, point)


def _block_gradient(columns: Any, counts: jax.Array, model: Parametrisation, point: jax.Array) -> Any:
    return jax.value_and_grad(model.block_log_likelihood, 2)(columns, counts, point)


def _block_expansion(columns: Any, counts: jax.Array, model: Parametrisation, point: jax.Array) -> Any:
    return newton.expand(lambda x: model.block_log_likelihood(columns, counts, x), point)


class UnsplitRows(Rows):
    """Rows in their own shape, which a kernel takes whole. They are used under `jit`."""

    def __len__(self) -> int:
        return 1

    def sum[R](self, kernel: Kernel[R], *parameters: Any, **_: Any) -> R:
        return kernel(self.columns, self.counts, *parameters)


class Objective[P: Parametrisation = Parametrisation](Node):
    """Minus the log marginal likelihood per row. Methods see only this, and never a row."""

    parametrisation: P
    rows: Rows
    parts: list[Rows]
    """What is summed in place of the rows."""

    @staticmethod
    def of[Q: Parametrisation](parametrisation: Q, rows: Rows) -> Objective[Q]:
        """For rows as `Parametrisation.rows` gives them."""
        return Objective(parametrisation, rows, parametrisation.condense(rows))

    @property
    def length(self) -> int:
        """How many rows a pass takes."""
        return max(map(len, self.parts))

    def value(self, points: jax.Array) -> jax.Array:
        """The objective at each point on the last axis."""
        return -self._each(self.parametrisation.log_likelihood, points) / self.parametrisation.size

    def expand(self, points: jax.Array) -> newton.Expansion:
        """The objective with its derivatives."""
        return self._each(self.parametrisation.expand, points).scaled(-1 / self.parametrisation.size)

    def sample(self, size: int) -> Objective[P]:
        """About the same function, from fewer rows."""
        rows = self.rows.sample(size)
        counts = rows.counts * (self.parametrisation.size / max(rows.counts.sum(), np.finfo(rows.dtype).eps))
        return Objective.of(self.parametrisation, rows.replace(counts=counts))

    def sum[R](self, kernel: Kernel[R], *parameters: Any, **options: Any) -> R:
        """A kernel's results, added over all the rows. This is for the parametrisation."""
        first, *others = (part.sum(kernel, *parameters, **options) for part in self.parts)
        return jax.tree.map(lambda x, *rest: sum(rest, x), first, *others) if others else first

    def _each[R](self, function: Callable[[Objective, jax.Array], R], points: jax.Array) -> R:
        """Few rows are taken at several points together. Only a conjugate prior gets several."""
        if points.ndim == 1:
            return function(self, points)
        lead, count = points.shape[:-1], math.prod(points.shape[:-1])
        width = points.shape[-1] if points.shape[-1] > 2 else 1
        # For rows on a device, each number of points would be another program.
        together = on_host(self.parts) or not on_host(points)
        size = block_size(count, self.length * width, host=on_host(points)) if together else 1

        def evaluate(block: jax.Array) -> R:
            return (
                function(self, block)
                if size > 1
                else jax.tree.map(lambda x: x[None], function(self, block[0]))
            )

        found = map_blocks(
            xp.either(evaluate, jax.checkpoint(evaluate)), points.reshape(count, -1), count, size
        )
        return jax.tree.map(lambda x: x.reshape(lead + x.shape[1:]), found)
