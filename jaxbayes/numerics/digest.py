"""Hashes of rows of numbers, the same on the host and on any device. They are not cryptographic."""

from typing import Any

import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.layout import per_event

_SEEDS = np.array([0x9E3779B9, 0x7F4A7C15], np.uint32)


def row_hashes(cells: Any) -> Any:
    """Two 32-bit words for each row of (..., rows, columns). Their sums over the rows are a digest.

    A float32 has the hash of the float64 that equals it.
    """
    cells = xp.moveaxis(cells, -1, 0).copy()  # NumPy is slow on a short last axis
    with np.errstate(over="ignore", invalid="ignore"):
        head = cells.astype(np.float32)
        halves = (
            xp.where(xp.isnan(x) | (x == 0), 0, x)
            for x in (head, (cells - head.astype(cells.dtype)).astype(np.float32))
        )
        words = xp.concatenate([half.view(np.uint32) for half in halves])
    places = _mix(np.arange(len(words), dtype=np.uint32) + _SEEDS[:, None])
    mixed = _mix(words[None] ^ per_event(places, words.ndim - 1))
    return xp.moveaxis(_mix(mixed.sum(axis=1, dtype=np.uint32)), 0, -1)


def _mix(words: Any) -> Any:
    """A bijection in which each bit moves about half of the others, with the constants of MurmurHash3."""
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
        words = (words ^ (words >> shift)) * np.uint32(factor)
    return words ^ (words >> 16)
