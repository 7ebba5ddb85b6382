"""Finding a column by its name."""

import re

from jaxbayes.tables.input.columns import Table
from jaxbayes.tables.wording import suggestion

_SHOWN_NAMES = 12


def find(header: list[str], name: str) -> int | None:
    """The column with exactly this name, or else with this name but for case, spaces and underscores."""
    for spell in (str, folded):
        matches = [position for position, found in enumerate(header) if spell(found) == spell(name)]
        if len(matches) > 1:
            raise ValueError(f"{len(matches)} columns are named {name!r}; rename all but one")
        if matches:
            return matches[0]
    return None


def folded(name: str) -> str:
    """A name in lower case, with underscores for spaces."""
    return re.sub(r"[\s_]+", "_", name.strip().casefold())


def not_found(table: Table, name: str, remedy: str) -> ValueError:
    """An error that shows the columns that there are."""
    shown = ", ".join(repr(found[:60]) for found in table.header[:_SHOWN_NAMES])
    more = ", ..." if len(table.header) > _SHOWN_NAMES else ""
    hint = f"; {table.hint}" if table.hint else ""
    return ValueError(
        f"there is no column {name!r}{suggestion(name, table.header)} among {shown}{more}; {remedy}{hint}"
    )
