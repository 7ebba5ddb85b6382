"""A table as it was given, and its columns once they have their roles."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import polars as pl

ROW = "row"
ROW_NAME = "row name"
CELL = "cell"
"""For `--per-row`, a file's columns have the roles `cell 1`, `cell 2` and so on."""
PROBLEM = "problem"
"""Where there is such a column, it says why a row's slice cannot be used."""


class Table(NamedTuple):
    """Cells under a header, whose names may repeat."""

    header: list[str]
    cells: pl.DataFrame
    first_row: int = 1
    """The number by which the user knows the first row."""
    hint: str = ""
    """What else to try if a column cannot be found."""
    decimal: str | None = "."
    """None stands for a comma, or a point in a column where that cannot mark thousands."""
    notes: Sequence[str] = ()
    """What the summary should say about how the file was read."""
    footer: int | None = None
    """How many rows `--skip-footer` left out, or None if it cannot be used."""
    categorical: Sequence[str] = ()
    """The columns that were declared categorical. Polars itself has no such type for numbers."""
    levels: Mapping[int, Sequence[str]] = {}
    """For the places of such columns in a frame, the order of their categories."""
    merged: Sequence[int] = ()
    """The places of the columns in which one cell of a workbook spans several rows."""
    is_file: bool = True

    def doubt(self, problem: str, option: str | None) -> ValueError:
        """An error about a row that may not be data. The `option` would leave it out of a file."""
        skip = f"use {option}" if option and self.is_file else "remove such rows"
        return ValueError(f"{problem}; unless it is data (--all-rows), {skip}")


class Columns(NamedTuple):
    """One column per role, and the `ROW` that each value came from, which is negative in a history."""

    frame: pl.DataFrame
    names: dict[str, str]
    """The user's name for each role that the table fills."""
    notes: Sequence[str] = ()
    """What the summary should say about how the cells were read."""
    levels: Mapping[str, Sequence[str]] = {}
    """The order of a role's categories, where the table declares one."""

    @property
    def keys(self) -> list[str]:
        """The labels that together name a group."""
        return group_keys(self.frame)

    def place(self, position: int) -> str:
        """A row, as the user knows it."""
        row = self.frame[ROW][position]
        return f"row {row}" if row > 0 else f"row {-row} of the history"

    def complain(self, role: str, position: int, problem: str) -> ValueError:
        """An error about one cell."""
        return ValueError(f"{self.place(position)}, column {self.names.get(role, role)!r}: {problem}")

    def refuse(self, role: str, broken: pl.Series | pl.Expr, problem: str) -> None:
        """Raise for the first broken cell. `problem` may show its `{value}`."""
        rows = self.frame.select(broken).to_series()
        if rows.any():
            position = rows.arg_true()[0]
            raise self.complain(role, position, problem.replace("{value}", repr(self.frame[role][position])))

    def require_usable(self) -> None:
        """Raise the error in the `PROBLEM` column, which was deferred so that it stops only its slice."""
        if PROBLEM in self.frame.columns and (problem := self.frame[PROBLEM].drop_nulls().first()):
            raise ValueError(problem)

    def require_constant(self, role: str) -> None:
        """Raise unless the rows of each group agree on a column."""
        if "group" in self.names:
            is_read = (pl.col(ROW) > 0) | pl.col(role).is_not_null()  # a history brings no kept columns
            changes = is_read & pl.col(role).ne_missing(pl.col(role).first().over(self.keys))
            self.refuse(role, changes, "{value} differs from the value in its group's first row")

    def of_groups(self, table: pl.DataFrame, *roles: str) -> pl.DataFrame:
        """For each row of a result, these columns of its group's first row."""
        keys = group_keys(table)
        firsts = self.frame.select(*keys, *roles).unique(keys, keep="first")
        return table.select(keys).join(firsts, keys, "left", maintain_order="left").select(roles)

    def count_incomplete(self, roles: Sequence[str]) -> int:
        """How many rows lack one of these numbers."""
        return self.frame.select(pl.any_horizontal(pl.col(roles).is_nan()).sum()).item()


def group_keys(frame: pl.DataFrame) -> list[str]:
    """The roles of the labels that together name a group, outermost first."""
    return [role for role in frame.columns if role in ("by", "group") or re.fullmatch(r"nest \d+", role)]


def numbered(prefix: str, names: Sequence[str]) -> list[str]:
    """The roles of the columns that `--nest`, `--covariate` or `--keep` names."""
    return [f"{prefix} {position + 1}" for position in range(len(names))]
