"""A run of the command line: the settings, and where the data come from and go to."""

import tomllib
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import msgspec

from jaxbayes.tables.options.fields import Count, Flag, Texts, checked, options
from jaxbayes.tables.options.schema import READING, Settings
from jaxbayes.tables.wording import choose

PARQUET = (".parquet", ".pq")
WHITESPACE = "whitespace"
PANELS = ("shrinkage", "intervals", "prior", "check", "influence", "forest", "funnel", "ranks")
_OUTPUTS = {"out": (".csv", ".tsv", ".xlsx", *PARQUET), "plot": (".png", ".svg", ".pdf"), "save": (".json",)}
_DATA = "a CSV, TSV, Parquet or xlsx file, or - for standard input"
_reading = partial(Flag, section=READING, applies=True)


class Job(msgspec.Struct, frozen=True):
    """The merged flags and config. `-` is standard input as `data`, and standard output as `out`."""

    settings: dict[str, Any]
    """What was asked of the analysis, as yet unchecked."""
    data: Annotated[str, Flag(_DATA, "DATA", spelling="data", applies=True)]
    config: str | None = None
    """The config, or for `apply` the saved fit."""
    history: str | None = None
    out: Annotated[
        str | None,
        Flag(
            "write the result to a file in any of DATA's formats, or - for standard output",
            "RESULT",
            applies=True,
        ),
    ] = None
    save: Annotated[str | None, Flag("keep the fit, for jaxbayes apply", "FIT.json")] = None
    plot: Annotated[str | None, Flag("draw the result in a PNG, SVG or PDF file", "FILE")] = None
    panels: Annotated[
        Texts,
        Flag(f"what --plot draws, if not the first four of {', '.join(PANELS)}", "NAME", spelling="--panel"),
    ] = ()

    separator: Annotated[
        str | None, _reading(f"between fields, or {WHITESPACE} (default: the header's , ; | or tab)", "CHAR")
    ] = None
    decimal: Annotated[
        str | None, _reading("the decimal mark (default: , between semicolons, else .)", "CHAR")
    ] = None
    skip_rows: Annotated[Count, _reading("lines above the header (default: 0)", "N")] = 0
    skip_footer: Annotated[Count, _reading("lines below the table (default: 0)", "N")] = 0
    skip_where: Annotated[Texts, _reading("rows to leave out; * matches anything", "NAME=TEXT")] = ()
    skip_hidden: Annotated[bool, _reading("leave out the rows that a workbook hides")] = False
    pad_rows: Annotated[bool, _reading("fill the end of a short row with empty fields")] = False
    multiline: Annotated[bool | None, _reading("whether quotes may span lines")] = None
    """None allows it, unless those lines look like rows."""
    row_names: Annotated[bool, _reading("the header has no field for the first column")] = False
    encoding: Annotated[str, _reading("of the text (default: utf-8)")] = "utf-8"
    sheet: Annotated[str | None, _reading("of a workbook (default: the first)", "NAME")] = None

    @classmethod
    def from_values(cls, values: dict[str, Any], config: str | None, history: str | None) -> Job:
        """Raise for a setting that makes no sense."""
        if "data" not in values:
            raise ValueError("name the data file, or a --config that does")
        if values.get("separator") in ("tab", r"\t"):
            values = values | {"separator": "\t"}
        settings = {name: value for name, value in values.items() if name in options(Settings)}
        own = checked(options(cls), {name: value for name, value in values.items() if name not in settings})
        return cls(settings, config=config, history=history, **own)

    def __post_init__(self) -> None:
        for name in self.panels:
            choose(name, PANELS, "panel")
        if self.panels and self.plot is None:
            raise ValueError("--panel needs --plot, to name the file")
        if self.skip_footer and all(is_parquet(name) for name in (self.data, self.history) if name):
            raise ValueError("--skip-footer is for text and .xlsx files; use --skip-where")
        for condition in self.skip_where:
            if "=" not in condition:
                raise ValueError(f"--skip-where takes NAME=TEXT, but got {condition!r}")
        if self.sheet is not None and not self.data.lower().endswith(".xlsx"):
            raise ValueError("--sheet is for .xlsx files")
        if self.history is not None and Path(self.data).resolve() == Path(self.history).resolve():
            raise ValueError("--history must differ from the data, or each row would count twice")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"the decimal mark must be . or , but got {self.decimal!r}")
        if self.separator is not None and self.separator != WHITESPACE and len(self.separator.encode()) != 1:
            raise ValueError(
                f"the separator must be one ASCII character, 'tab' or {WHITESPACE!r}, "
                f"but got {self.separator!r}"
            )
        for flag, suffixes in _OUTPUTS.items():
            name = getattr(self, flag)
            is_file = name is not None and (flag, name) != ("out", "-")
            if is_file and Path(name).suffix.lower() not in suffixes:
                raise ValueError(f"--{flag} must end in {', '.join(suffixes)}, but got {name!r}")

    @property
    def inputs(self) -> list[str]:
        """The files to read."""
        return [name for name in (self.data, self.config, self.history) if name is not None]

    @property
    def files(self) -> list[str]:
        """The files to write."""
        return [name for flag in _OUTPUTS if (name := getattr(self, flag)) not in (None, "-")]


def is_parquet(name: str) -> bool:
    """A folder is one table in many Parquet files."""
    return Path(name).suffix.lower() in PARQUET or Path(name).is_dir()


def load_config(path: Path) -> dict[str, Any]:
    """The settings in a TOML file, with its paths made relative to the file."""
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None
    named = {name.replace("-", "_"): value for name, value in document.items()}
    values = checked(options(Settings) | options(Job), named, path)
    paths = [name for name in ("data", *_OUTPUTS) if values.get(name, "-") != "-"]
    return values | {name: str(path.parent / values[name]) for name in paths}
