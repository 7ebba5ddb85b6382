"""`Rows` gives the same sums wherever the rows are, and however many."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxbayes.core import xp
from jaxbayes.core.precision import public
from jaxbayes.core.rows import Rows

pytestmark = pytest.mark.usefixtures("x64")


def moments(columns, counts, shift):
    values, scale = columns
    return xp.sum(counts * (values - shift) ** 3 / scale), xp.sum(counts)


def peak(columns, counts):
    return xp.where(counts > 0, columns[0], -np.inf).max()


def shifted(columns, counts, shifts):
    return counts[:, None] * (columns[0][:, None] - shifts[None])


def make(count, **options):
    rng = np.random.default_rng(count)
    return Rows((rng.normal(-9, 1, count), np.full(1, 2.0)), rng.integers(0, 3, count) * 1.0, **options)


@pytest.mark.parametrize("place", [lambda f: f, jax.jit], ids=["host", "traced"])
@pytest.mark.parametrize(
    ("count", "cells", "compiled"),
    [
        (1, 1, True),
        (50, 1, None),
        (50, 2**11, None),
        (600, 1, True),
        (2**15 + 1, 1, None),
        (70_001, 1, False),
    ],
)
def test_blocks_count_each_row_once(place, count, cells, compiled):
    rows, shifts = make(count, cells=cells), np.arange(3.0)
    calls = (Rows.sum, moments, 0.5), (Rows.max, peak), (Rows.map, shifted, shifts)
    found = place(lambda rows: [method(rows, *rest, compiled=compiled) for method, *rest in calls])(rows)
    block = rows.columns, rows.counts
    expected = moments(*block, 0.5), peak(*block), shifted(*block, shifts)
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-12, strict=True)


def test_a_sum_over_blocks_differentiates_twice_in_reverse():
    rows = make(50, cells=2**11)
    values, scale = rows.columns

    def total(values):
        return rows.replace(columns=(values, scale)).sum(moments, 0.5)[0]

    np.testing.assert_allclose(jax.grad(total)(values), 1.5 * rows.counts * (values - 0.5) ** 2)
    np.testing.assert_allclose(jax.jacrev(jax.grad(total))(values), np.diag(3 * rows.counts * (values - 0.5)))


@pytest.mark.parametrize("place", [public, jax.jit], ids=["host", "traced"])
def test_a_sample_keeps_the_rows_of_most_interest_and_the_total_count(place):
    values = np.where(np.arange(4096) % 1000 == 7, 50.0, 1.0)
    sample = place(lambda x: Rows(x, xp.ones_like(x)).sample(64, x))(values)
    assert len(sample) == 64
    assert sample.counts.sum() == 4096
    assert jnp.sum(sample.counts * sample.columns) == values.sum()
