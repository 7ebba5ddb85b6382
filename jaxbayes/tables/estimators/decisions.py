"""The columns and the totals that `--hits`, `--loss`, `--ranks` and `--total` ask for, in any model.

`unit` is the reported value over the one that the distributions describe.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl

from jaxbayes.distributions import Distribution
from jaxbayes.tables.estimators.result import is_hit, summaries, with_s_values
from jaxbayes.tables.input import cells
from jaxbayes.tables.input.columns import Columns, numbered
from jaxbayes.tables.models.catalogue import model_of
from jaxbayes.tables.options.schema import Settings
lazy from jaxbayes import decisions

_SUMMED = ("trials", "exposure", "weight")


def threshold(settings: Settings, unit: float = 1.0) -> float | None:
    """`--threshold`, on the scale of the distributions."""
    if settings.threshold is None:
        return None
    return math.log(settings.threshold) if settings.log else settings.threshold / unit


def reference(settings: Settings, population_mean: Callable[[], Any], unit: float = 1.0) -> Any:
    """What hits and losses are measured from. A learned prior has a null value of its own."""
    if settings.hits is None and not settings.loss:
        return 0.0
    if not settings.against_mean:
        if (given := threshold(settings, unit)) is not None:
            return given
        if model_of(settings).has_error_rates(settings):
            return 0.0
    return population_mean()


def of_rows(marginals: Distribution, reference: Any, settings: Settings, unit: float = 1.0) -> dict[str, Any]:
    """The columns that depend on a row alone."""
    found = {}
    if settings.loss:
        side = "below" if settings.side == "below" else "above"
        found["expected_loss"] = unit * decisions.expected_loss(marginals, reference, side)
    if settings.hits is not None:
        hits = decisions.Hits.of(marginals, reference, settings.side or "both")
        found |= {"side": hits.direction, "lfsr": hits.lfsr, "log_lfsr": hits.log_lfsr}
    return found


def of_ranks(ranks: Callable[[], decisions.Ranks], columns: Columns, settings: Settings) -> dict[str, Any]:
    """The columns that compare the groups, if they are wanted."""
    if not settings.ranks:
        return {}
    _refuse_frequencies(columns, "--ranks")
    found = {"rank": (own := ranks()).mean}
    found["rank_lower"], found["rank_upper"] = own.interval(settings.level)
    own = own.reversed if settings.side == "below" else own
    return found | {"best": own.best} | ({"in_top": own.top(settings.top)} if settings.top else {})


def totals(
    total: Callable[[Any], decisions.Total],
    table: pl.DataFrame,
    shape: tuple[int, ...],
    columns: Columns,
    settings: Settings,
    unit: float = 1.0,
) -> pl.DataFrame | None:
    """A row for each `--total` and component. `total` takes weights of the shape that the table has."""
    if not settings.total:
        return None
    _refuse_frequencies(columns, "--total")
    components = table[: math.prod(shape[1:]), table.get_column_index("raw") - 1]
    parts = []
    for name in settings.total:
        weights = _weights(name, table, columns, settings).cast(pl.Float64).to_numpy()
        numbers = of_total(total(unit * weights.reshape(shape)), settings)
        labels = [components.head(numbers.height)] if len(shape) > 1 else []
        parts.append(numbers.select(pl.lit(name).alias("total"), *labels, pl.all()))
    return pl.concat(parts)


def of_total(total: decisions.Total, settings: Settings) -> pl.DataFrame:
    """A row for each component."""
    found = summaries(total, settings.level, threshold(settings))
    return pl.DataFrame({key: np.ravel(x) for key, x in found.items()}, nan_to_null=True)


def chosen(name: str, table: pl.DataFrame, settings: Settings) -> pl.Series:
    """Which of the table's rows the total `all` or `hits` has."""
    if name == "all":
        return pl.repeat(True, table.height, eager=True)
    return with_s_values(table).select(is_hit(settings)).to_series().fill_null(False)


def summand(name: str, columns: Columns, settings: Settings) -> tuple[str, Columns] | None:
    """The role of a column of weights, and the columns with those as numbers. None if groups sum it."""
    role = numbered("summand", settings.summands)[settings.summands.index(name)]
    if columns.names[role] in map(columns.names.get, _SUMMED):
        return None
    columns = columns._replace(frame=columns.frame.with_columns(cells.parse(columns, role, ".", "")))
    columns.refuse(role, ~pl.col(role).is_finite(), "a weight in a total must be a finite number")
    return role, columns


def _weights(name: str, table: pl.DataFrame, columns: Columns, settings: Settings) -> pl.Series:
    """One for each row of the table."""
    if name not in settings.summands:
        return chosen(name, table, settings)
    if not (found := summand(name, columns, settings)):
        return table["weight"]
    role, columns = found
    columns.require_constant(role)
    return columns.of_groups(table, role)[role]


def _refuse_frequencies(columns: Columns, flag: str) -> None:
    if "frequency" in columns.frame.columns:
        raise ValueError(f"{flag} needs a row for each group, and so takes no frequency column")
