"""The Schur complement of a large design, by conjugate gradients, on the host.

Variances and the log determinant come from seeded draws x = S⁻¹r, where r has the covariance S. With D the
block diagonal of S and y = x - D⁻¹r, S⁻¹ = D⁻¹ + E[y xᵀ], and its diagonal blocks are D⁻¹ + E[y yᵀ]. So only
what the neighbouring levels add is estimated, which is nothing for two nested factors.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.inference.mixed.elimination import Blocks, Effects, InverseParts, Neighbours, by_factor
from jaxbayes.inference.mixed.pattern import Pattern
from jaxbayes.inference.mixed.statistics import NormalRows
from jaxbayes.numerics import covariance as cov
from jaxbayes.numerics.linear import diagonal, solve_positive
from jaxbayes.numerics.sparse import Strips, segment_sum

BATCH = 16
_TOLERANCE, _ROUGH_TOLERANCE, _MOST_STEPS = 1e-8, 1e-4, 1000
_LEAST_RELIABILITY = 0.05  # a variance below this is measured against it


class Errors(NamedTuple):
    """The standard errors that the draws cause."""

    variances: float
    """Relative, for the factor where it is largest."""
    sds: float
    """Relative, at the 99th percentile of a factor's effects."""
    log_likelihood: float


class Draws:
    """A `Solver`. It keeps the same random numbers for every value of the covariances."""

    def __init__(self, pattern: Pattern, rows: NormalRows, units: list[Any]) -> None:
        self.pattern, self.slopes, self.units = pattern, rows.slopes, units
        self.root_weights = np.sqrt(rows.weights)
        self.batches: list[list[tuple[Any, Any]]] = []
        """For each factor, the random parts of r that come from its prior and from its rows."""

    def grow_to(self, batches: int) -> None:
        """Add batches of draws."""
        design = self.pattern.design
        while len(self.batches) < batches:
            rng = np.random.default_rng(len(self.batches))
            bits = rng.integers(0, 2**BATCH, len(self.root_weights), np.uint16)
            batch = []
            for z, codes, shape, unit in zip(
                self.slopes, design.codes, self.pattern.shapes, self.units, strict=True
            ):
                sums = [_signed_sums(self.root_weights * term, bits, codes, shape[0]) for term in z]
                batch.append((rng.choice([-1.0, 1.0], (*shape, BATCH)), unit * np.stack(sums, axis=1)))
            self.batches.append(batch)

    def __call__(self, blocks: Blocks, roots: Effects) -> Iterative:
        def rights() -> Iterator[Effects]:
            for batch in self.batches:
                yield [own + cov.product(x.T, rows) for x, (own, rows) in zip(roots, batch, strict=True)]

        return Iterative(blocks, [*self.pattern.strips, self.pattern.own_strips], rights)


def _signed_sums(values: np.ndarray, bits: np.ndarray, codes: np.ndarray, levels: int) -> np.ndarray:
    """Each level's sum of its rows' values, under the signs that each bit gives them."""
    nibbles = np.arange(16)
    signs = 1.0 - 2 * (nibbles[:, None] >> np.arange(4) & 1)
    places = codes.astype(np.int64) * 16
    sums = (np.bincount(places + (bits >> shift & 15), values, 16 * levels) for shift in range(0, BATCH, 4))
    return np.hstack([x.reshape(levels, 16) @ signs for x in sums])


class _Sampled(NamedTuple):
    variances: Effects
    log_determinant: float
    errors: Errors
    draws: list[tuple[np.ndarray, np.ndarray]]


class Iterative:
    """A `Complement`, preconditioned by D."""

    def __init__(self, blocks: Blocks, strips: list[Strips], rights: Callable[[], Iterator[Effects]]) -> None:
        self.pattern, self.rights, self.converged, self.source = blocks.pattern, rights, True, blocks
        values = blocks.coupling.ravel()
        matrices = map(Strips.matrix, strips, (values, values, blocks.own), strict=True)
        self.coupling, self.transposed, self.own = (
            x._replace(values=jax.device_put(x.values)) for x in matrices
        )
        self.blocks = [
            own - segment_sum(cov.product(x.mT, x), self.pattern.cells[0, k].second, len(own))
            for k, own in enumerate(blocks.diagonal, 1)
            for x in [blocks.cells[0, k]]
        ]
        solved = [solve_positive(block, cov.identity_like(block)) for block in self.blocks]
        self.inverses, self.log_blocks = [x for x, _ in solved], sum(float(logs.sum()) for _, logs in solved)

    @property
    def log_determinant(self) -> float:
        return self._sampled.log_determinant

    @property
    def errors(self) -> Errors:
        return self._sampled.errors

    def up(self, rest: Any) -> Any:
        return np.asarray(self.coupling @ rest)

    def down(self, first: Any) -> Any:
        return np.asarray(self.transposed @ first)

    def solve(self, right: Any, *, roughly: bool = False) -> Any:
        parts = (right[:, start : start + BATCH] for start in range(0, right.shape[1], BATCH))
        tolerance = _ROUGH_TOLERANCE if roughly else _TOLERANCE
        return np.hstack([self._conjugate_gradients(x, tolerance)[0] for x in parts])

    def variances(self) -> Effects:
        return self._sampled.variances

    def neighbours(self) -> Neighbours:
        """With D in place of S. What that leaves out mostly cancels in the sum of a row's effects."""
        return self.source.if_independent(self.inverses, with_cells=True)

    def inverse_parts(self) -> InverseParts:
        draws = self._sampled.draws
        return *self.neighbours(), ((x, y / (BATCH * len(draws))) for x, y in draws)

    def _product(self, x: Any, pushed: Any = None) -> Any:
        """S x, perhaps given B x."""
        pulled = self.transposed @ (self.coupling @ x if pushed is None else pushed)
        return np.asarray(self.own @ x) - np.asarray(pulled)

    def _blockwise(self, matrices: Effects, x: Any) -> Any:
        parts = zip(matrices, by_factor(self.pattern, x), strict=True)
        return np.concatenate([cov.product(matrix, part).reshape(-1, x.shape[1]) for matrix, part in parts])

    def _conjugate_gradients(self, right: Any, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
        """The solutions, and for each step each column's length α and squared residual."""
        x, residual, steps = np.zeros_like(right), right.copy(), list[Any]()
        direction = self._blockwise(self.inverses, residual)
        size = first = np.einsum("ij,ij->j", residual, direction)
        while not steps or (np.any(size > tolerance**2 * first) and len(steps) < _MOST_STEPS):
            product, is_open = self._product(direction), size > 1e-28 * first
            length = np.where(is_open, size / np.einsum("ij,ij->j", direction, product), 0)
            steps.append((length, size))
            x += length * direction
            residual -= length * product
            scaled = self._blockwise(self.inverses, residual)
            size, last = np.einsum("ij,ij->j", residual, scaled), size
            direction = scaled + np.where(is_open, size / last, 0) * direction
        self.converged &= len(steps) < _MOST_STEPS
        return x, np.array(steps)

    @functools.cached_property
    def _sampled(self) -> _Sampled:
        shape, logs, draws = (*self.pattern.shapes[0], BATCH), [], []
        sums: list[Any] = [0] * len(self.pattern.shapes)
        squares, traces = sums.copy(), []
        for right in self.rights():
            x, steps = self._conjugate_gradients(self.source.reduced(right, self), _ROUGH_TOLERANCE)
            pushed = self.up(x)
            # Unlike x - D⁻¹r, this keeps its relative accuracy for a factor whose variance is near zero.
            y = self._blockwise(self.inverses, self._blockwise(self.blocks, x) - self._product(x, pushed))
            pairs = [
                tuple(cov.product(self.source.whitening.mT, z.reshape(shape)) for z in (self.up(y), pushed)),
                *((z, z) for z in by_factor(self.pattern, y)),
            ]
            for k, (a, b) in enumerate(pairs):
                sums[k] += np.einsum("lis,ljs->lij", a, b)
                squares[k] += np.einsum("lis,lis->li", a * b, a * b)
            traces.append([np.einsum("lis,lis->s", a, b) for a, b in pairs])
            logs.append(_log_determinants(steps))
            draws.append((x, y))
        count = BATCH * len(draws)
        known = self.source.if_independent(self.inverses)[0]
        variances = [x + cov.symmetric(total) / count for x, total in zip(known, sums, strict=True)]
        errors = _errors(variances, sums, squares, np.hstack(traces), np.concatenate(logs))
        return _Sampled(variances, self.log_blocks + np.mean(logs), errors, draws)


def _log_determinants(steps: np.ndarray) -> np.ndarray:
    """Each draw's log det D⁻¹S, by Lanczos quadrature of (log s - s + 1) / s, as tr(D⁻¹S - I) = 0."""
    lengths, sizes = steps.transpose(1, 2, 0)
    inverses = 1 / np.where(lengths > 0, lengths, 1)
    growth = np.where(lengths[:, 1:] > 0, sizes[:, 1:] / sizes[:, :-1], 0)
    matrices, places = np.zeros((*lengths.shape, lengths.shape[1])), np.arange(lengths.shape[1])
    matrices[:, places, places] = inverses + np.pad(growth * inverses[:, :-1], ((0, 0), (1, 0)))
    matrices[:, places[1:], places[:-1]] = np.sqrt(growth) * inverses[:, :-1]
    values, vectors = np.linalg.eigh(np.nan_to_num(matrices))
    return sizes[:, 0] * np.sum(vectors[:, 0] ** 2 * (np.log(values) - values + 1) / values, axis=1)


def _errors(variances: Effects, sums: Any, squares: Any, traces: np.ndarray, logs: np.ndarray) -> Errors:
    """A variance's information is about its levels times their squared reliability, 1 - diag H⁻¹."""
    count, relative, sds = len(logs), [], []
    for blocks, total, square, trace in zip(variances, sums, squares, traces, strict=True):
        own = diagonal(blocks)
        reliability = max(1 - float(own.mean()), 1e-300)
        relative.append(trace.std() / (own.size * reliability * max(reliability, _LEAST_RELIABILITY)))
        scatter = np.sqrt(np.maximum(square / count - (diagonal(total) / count) ** 2, 0))
        sds.append(np.quantile(scatter / own, 0.99) / 2)
    return Errors(*np.array([max(relative), max(sds), logs.std() / 2]) / np.sqrt(count - 1))
