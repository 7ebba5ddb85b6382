"""A run of the command line: the settings, and where the data come from and go to."""

import dataclasses
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxbayes.tables.settings import SETTING_TYPES, require_types

PARQUET = (".parquet", ".pq")
_OUTPUTS = {"out": (".csv", ".tsv", ".xlsx", *PARQUET), "plot": (".png", ".svg", ".pdf"), "save": (".json",)}
_CONFIG_TYPES: dict[str, type] = {
    **SETTING_TYPES,
    **dict.fromkeys(("data", *_OUTPUTS, "separator", "decimal", "encoding", "sheet"), str),
    **dict.fromkeys(("skip_rows", "skip_footer"), int),
    **dict.fromkeys(("row_names", "pad_rows", "multiline", "all_rows"), bool),
    "skip_where": list,
    "hits": float,
}


@dataclasses.dataclass(frozen=True)
class Job:
    """The merged flags and config. `-` is standard input as `data`, and standard output as `out`."""

    settings: dict[str, Any]
    """What was asked of the analysis, as yet unchecked."""
    data: str
    config: str | None = None
    """The config, or for `apply` the saved fit."""
    history: str | None = None
    out: str | None = None
    hits: float | None = None
    plot: str | None = None
    save: str | None = None
    separator: str | None = None
    decimal: str | None = None
    skip_rows: int = 0
    skip_footer: int = 0
    skip_where: Sequence[str] = ()
    all_rows: bool = False
    row_names: bool = False
    pad_rows: bool = False
    multiline: bool | None = None
    """Whether a quoted field may span lines. None allows it unless those look like rows."""
    encoding: str = "utf-8"
    sheet: str | None = None

    @classmethod
    def from_values(cls, values: dict[str, Any]) -> Job:
        """Raise for a setting that makes no sense."""
        if "data" not in values:
            raise ValueError("name the data file, or a --config that does")
        if values.get("separator") in ("tab", r"\t"):
            values = values | {"separator": "\t"}
        settings = {name: value for name, value in values.items() if name in SETTING_TYPES}
        return cls(settings, **{name: value for name, value in values.items() if name not in settings})

    def __post_init__(self) -> None:
        if min(self.skip_rows, self.skip_footer) < 0:
            raise ValueError(f"--skip-{'rows' if self.skip_rows < 0 else 'footer'} must not be negative")
        if self.skip_footer and all(
            Path(x).suffix.lower() in PARQUET for x in (self.data, self.history) if x
        ):
            raise ValueError("--skip-footer is for text and .xlsx files; use --skip-where")
        for condition in self.skip_where:
            if not isinstance(condition, str) or "=" not in condition:
                raise ValueError(f"--skip-where takes NAME=TEXT, but got {condition!r}")
        if self.hits is not None and not 0 < self.hits < 1:
            raise ValueError(f"--hits must lie between 0 and 1, but got {self.hits:g}")
        if self.sheet is not None and not self.data.lower().endswith(".xlsx"):
            raise ValueError("--sheet is for .xlsx files")
        if self.history is not None and Path(self.data).resolve() == Path(self.history).resolve():
            raise ValueError("--history must differ from the data, or each row would count twice")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"the decimal mark must be . or , but got {self.decimal!r}")
        if self.separator is not None and len(self.separator.encode()) != 1:
            raise ValueError(
                f"the separator must be one ASCII character or 'tab', but got {self.separator!r}"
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


def load_config(path: Path) -> dict[str, Any]:
    """The settings in a TOML file, with its paths made relative to the file."""
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None
    values = {name.replace("-", "_"): value for name, value in document.items()}
    require_types(values, _CONFIG_TYPES, path)
    paths = [name for name in ("data", *_OUTPUTS) if values.get(name, "-") != "-"]
    return values | {name: str(path.parent / values[name]) for name in paths}
