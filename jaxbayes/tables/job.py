"""A run of the command line: the settings, and where the data come from and go to."""

import dataclasses
import tomllib
from pathlib import Path
from typing import Any

from jaxbayes.tables.settings import Settings, Structure, choose

PARQUET = (".parquet", ".pq")
_OUTPUTS = {"out": (".csv", ".tsv", ".xlsx", *PARQUET), "plot": (".png", ".svg", ".pdf")}
_CONFIG_TYPES: dict[str, type] = {
    **dict.fromkeys(("data", *_OUTPUTS, "model", "prior", "method", "intercept", "noise", "hyperprior"), str),
    **dict.fromkeys(("separator", "decimal", "encoding", "sheet"), str),
    **dict.fromkeys(("columns", "at"), dict),
    **dict.fromkeys(("nest", "covariates", "categorical"), list),
    **dict.fromkeys(("level", "noise_df", "noise_scale", "hyperprior_scale"), float),
    "skip_rows": int,
}


@dataclasses.dataclass(frozen=True)
class Job:
    """The merged flags and config. `-` is standard input as `data`, and standard output as `out`."""

    settings: Settings
    data: str
    config: str | None = None
    out: str | None = None
    plot: str | None = None
    separator: str | None = None
    decimal: str | None = None
    skip_rows: int = 0
    encoding: str = "utf-8"
    sheet: str | None = None

    @classmethod
    def from_values(cls, values: dict[str, Any]) -> "Job":
        """Raise for a setting that makes no sense."""
        if "data" not in values:
            raise ValueError("name the data file, or a --config that does")
        if values.get("separator") in ("tab", r"\t"):
            values = values | {"separator": "\t"}
        analysis = {field.name for field in dataclasses.fields(Settings)} | set(Structure._fields)
        settings = Settings.checked(**{name: value for name, value in values.items() if name in analysis})
        return cls(settings, **{name: value for name, value in values.items() if name not in analysis})

    def __post_init__(self) -> None:
        if self.skip_rows < 0:
            raise ValueError("--skip-rows must not be negative")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"the decimal mark must be . or , but got {self.decimal!r}")
        if self.separator is not None and len(self.separator.encode()) != 1:
            raise ValueError(
                f"the separator must be one ASCII character or 'tab', but got {self.separator!r}"
            )
        for flag, suffixes in _OUTPUTS.items():
            name = getattr(self, flag)
            if (
                name is not None
                and (flag, name) != ("out", "-")
                and Path(name).suffix.lower() not in suffixes
            ):
                raise ValueError(f"--{flag} must end in {', '.join(suffixes)}, but got {name!r}")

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
    for name, value in values.items():
        kind = _CONFIG_TYPES[choose(name, _CONFIG_TYPES, f"setting in {path}")]
        if type(value) is not kind and (type(value), kind) != (int, float):
            raise ValueError(f"{name} in {path} must be of type {kind.__name__}, but got {value!r}")
    paths = [name for name in ("data", *_OUTPUTS) if values.get(name, "-") != "-"]
    return values | {name: str(path.parent / values[name]) for name in paths}
