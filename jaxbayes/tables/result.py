"""What every model gives back: the same columns, and a description for the summary."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from jaxbayes.numerics.status import Status
from jaxbayes.tables.columns import Columns

_SHOWN_NUMBERS = 10


class Description(NamedTuple):
    """A model's part of the summary."""

    lines: Sequence[tuple[str, str]]
    notes: Sequence[str] = ()
    at_boundary: str = "The groups differ no more than their noise explains, so all get the same estimate."
    not_converged: str = "The fit DID NOT CONVERGE; do not rely on these numbers."
    left_out: str = "had variance 0, which maximum likelihood must leave out of the fit"


class Analysis(NamedTuple):
    """A result, with what its summary needs."""

    table: pl.DataFrame
    fit: Any
    groups: int
    missing_rows: int
    """How many of the input's rows had a missing value."""
    describe: Callable[[], Description]


class Estimates(NamedTuple):
    """The columns of every result. Each broadcasts to (groups, *components)."""

    raw: Any
    weight: Any
    prior_mean: Any
    credibility: Any
    posterior_mean: Any
    posterior_sd: Any
    lower: Any
    upper: Any
    status: Any


def tabulate(
    columns: Columns,
    labels: pl.DataFrame,
    shape: tuple[int, ...],
    estimates: Estimates,
    extras: Mapping[str, Any],
) -> pl.DataFrame:
    """The labels under the user's names, then the estimates. Groups beyond `shape` are padding."""
    cells = {
        name: np.broadcast_to(values[: shape[0]], shape).ravel()
        for name, values in {**estimates._asdict(), **extras}.items()
    }
    result = pl.DataFrame(cells | {"status": _in_words(cells["status"])}, nan_to_null=True)
    taken = {*result.columns, *labels.columns}
    names = {
        role: name for role in labels.columns if (name := columns.names.get(role, "")) and name not in taken
    }
    if len(set(names.values())) < len(names):
        names = {}
    return labels.rename(names).hstack(result)


def require_information(status: Any) -> None:
    """Raise if a fit had nothing to go on."""
    if status & Status.NO_DATA:
        raise ValueError("no row carries any information to fit a prior to")


def counted(count: int, noun: str) -> str:
    """Such as `1 group` or `1,200 groups`."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def numbers(values: Any) -> str:
    """A number, a vector or a matrix on one short line."""
    if np.ndim(values) == 0:
        return f"{values:.7g}" if 1e5 <= abs(values) < 1e7 else f"{values:.5g}"
    shown = [numbers(value) for value in values[:_SHOWN_NUMBERS]]
    return f"({', '.join(shown + ['...'] * (len(values) > _SHOWN_NUMBERS))})"


def _in_words(status: np.ndarray) -> pl.Series:
    codes = pl.Series(status)
    return codes.replace_strict({code: Status(code).words for code in codes.unique()}, return_dtype=pl.String)
