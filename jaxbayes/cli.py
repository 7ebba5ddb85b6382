"""The command line. JAX and Polars load only once the arguments make sense."""

import argparse
import collections
import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import jaxbayes
from jaxbayes.tables.job import Job, load_config
from jaxbayes.tables.settings import COMPONENTS, HYPERPRIORS, MODELS, NOISE_DF, NOISES, Settings, suggestion
from jaxbayes.tables.startup import running_jax
lazy from jaxbayes.tables import reading, result, saved, shrink, streaming, summary, writing

_MISTAKE = 2
_DATA = "a CSV, TSV, Parquet or xlsx file, or - for standard input"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        flags, unknown = super().parse_known_args(args, namespace)
        if unknown:
            hint = suggestion(unknown[0].partition("=")[0], re.findall(r"--[\w-]+", self.format_usage()))
            self.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
        return flags, unknown


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    try:
        flags = vars(_parser().parse_args(arguments))
        flags.pop("run")(_job(flags))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ValueError, OSError, ModuleNotFoundError) as error:
        print(f"jaxbayes: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return _MISTAKE
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jaxbayes", description=jaxbayes.__doc__)
    parser.add_argument("--version", action="version", version=jaxbayes.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    fit = commands.add_parser(
        "fit",
        help="fit a prior to a table and shrink its rows",
        description="Fit a prior to a table, and give each group its posterior.",
        epilog="models:\n" + "\n".join(f"  {name:<13}{model.usage}" for name, model in MODELS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
    )
    fit.set_defaults(run=_fit)
    add = fit.add_argument
    add("data", nargs="?", metavar="DATA", help=_DATA)
    add("--config", metavar="FILE", help="a TOML file with any of these settings; flags win")
    add("--model", help="the kind of data; see below")
    add("--prior", help="the family of the prior (default: the model's first)")
    add("--method", help="how to fit it (default: the prior's first)")
    add("--by", metavar="NAME", help="a column, each of whose values gets a fit of its own")
    add("--save", metavar="FIT.json", help="keep the fit, for jaxbayes apply")
    add("--plot", metavar="FILE", help="draw the result in a PNG, SVG or PDF file")
    add(
        "--hits", type=float, metavar="RATE", help="list only the surest rows, with this share of wrong signs"
    )
    _add_shared(fit, "0.95")
    _add_model_options(fit)

    apply = commands.add_parser(
        "apply",
        help="shrink new rows with a saved fit",
        description="Give each group of a table, of any size, its posterior under a saved fit.",
        argument_default=argparse.SUPPRESS,
    )
    apply.set_defaults(run=_apply)
    apply.add_argument("saved", metavar="FIT.json", help="what jaxbayes fit --save wrote")
    apply.add_argument("data", metavar="DATA", help=_DATA)
    apply.add_argument("--history", metavar="FILE", help="earlier rows, which count towards DATA's groups")
    _add_shared(apply, "as saved")
    return parser


def _add_shared(command: argparse.ArgumentParser, level: str) -> None:
    add = command.add_argument
    add("--out", metavar="RESULT", help="write all rows to a file like DATA, or - for standard output")
    add("--column", action="append", metavar="ROLE=NAME", help="a role's column, one number, or none")
    add("--keep", action="append", metavar="NAME", help="a column to copy to the result")
    add("--level", type=float, help=f"the probability that an interval holds (default: {level})")
    add("--threshold", type=float, metavar="X", help="add the probability of exceeding this value")
    add("--at", action="append", metavar="NAME=VALUE", help="a covariate's value at which to predict")

    add = command.add_argument_group("reading the data").add_argument
    add("--separator", metavar="CHAR", help="between fields (default: the header's , ; | or tab)")
    add("--decimal", metavar="CHAR", help="the decimal mark (default: , between semicolons, else .)")
    add("--skip-rows", type=int, metavar="N", help="lines above the header (default: 0)")
    add("--skip-footer", type=int, metavar="N", help="lines below the table (default: 0)")
    add("--skip-where", action="append", metavar="NAME=TEXT", help="rows to leave out; * matches anything")
    add("--all-rows", action="store_true", help="no row is a total or a note")
    add("--pad-rows", action="store_true", help="a short row lacks only its last fields")
    add("--multiline", action=argparse.BooleanOptionalAction, help="whether quotes may span lines")
    add("--row-names", action="store_true", help="the header has no field for the first column")
    add("--encoding", help="of the text (default: utf-8)")
    add("--sheet", metavar="NAME", help="of a workbook (default: the first)")


def _add_model_options(fit: argparse.ArgumentParser) -> None:
    add = fit.add_argument_group("covariates and two-stage priors").add_argument
    add("--covariate", action="append", dest="covariates", metavar="NAME", help="a column to regress on")
    add("--categorical", action="append", metavar="NAME", help="a covariate whose numbers are only labels")
    add("--trend", action="append", metavar="NAME", help="a covariate whose effect is a smooth curve")
    add("--spread", action="append", metavar="NAME", help="a covariate that moves the prior's spread too")
    add("--predict", action="store_true", help="add a row for a new group; --at implies it")
    add("--hyperprior", help=f"on the prior's spread: {', '.join(HYPERPRIORS)} (default: the first)")
    add("--hyperprior-scale", type=float, metavar="SCALE", help="of a half-cauchy or half-normal")

    add = fit.add_argument_group("adaptive, point-normal and point-laplace priors").add_argument
    add("--mode", type=float, metavar="X", help="where the point mass is (default: 0)")
    add("--fit-mode", action="store_true", help="estimate the mode instead")
    add("--null-penalty", type=float, metavar="N", help="imaginary null rows, for adaptive (default: 9)")
    add("--components", metavar="KIND", help=f"of adaptive: {', '.join(COMPONENTS)} (default: the first)")
    add("--principal-components", type=int, metavar="N", help="learn this many patterns across outcomes")
    add("--fit-correlation", action="store_true", help="estimate that of the outcomes' errors from null rows")

    add = fit.add_argument_group("the location model").add_argument
    add("--noise", help=f"the shape of the errors: {', '.join(NOISES)} (default: the first)")
    add("--noise-df", type=float, metavar="DF", help=f"of student-t noise (default: {NOISE_DF:g})")
    add("--noise-scale", type=float, metavar="SCALE", help="(default: fitted)")

    add = fit.add_argument_group("the credibility model").add_argument
    add("--nest", action="append", metavar="NAME", help="a level above the groups; repeat it, top first")
    add("--intercept", metavar="PLACE", help="of a credibility regression: origin (default) or barycentre")


def _job(flags: dict[str, Any]) -> Job:
    values = load_config(Path(flags["config"])) if "config" in flags else {}
    if "saved" in flags:
        flags["config"] = flags.pop("saved")
    named = _pairs(flags.pop("column", []), "--column takes ROLE=NAME", may_be_empty=True)
    columns = values.get("columns", {}) | named
    at = values.get("at", {}) | _pairs(flags.pop("at", []), "--at takes NAME=VALUE")
    return Job.from_values(values | flags | {"columns": columns, "at": at})


def _pairs(texts: list[str], usage: str, *, may_be_empty: bool = False) -> dict[str, str]:
    pairs = {}
    for text in texts:
        key, sign, pairs[key] = text.partition("=")
        if not (sign if may_be_empty else pairs[key]):
            raise ValueError(f"{usage}, but got {text!r}")
    return pairs


def _fit(job: Job) -> None:
    settings = Settings.checked(**job.settings)
    if job.hits is not None and not settings.has_error_rates:
        raise ValueError(
            "--hits needs error rates, which estimates get from a prior such as --prior adaptive"
        )
    if job.plot is not None:
        from jaxbayes.tables import plots  # fails now, and not after the fit, if matplotlib is absent
    with writing.staged(job.files, job.inputs) as scratch, contextlib.ExitStack() as stack:
        table = reading.read(job)
        stack.enter_context(running_jax())
        shrunk = shrink.analyse(table, settings)
        rows = shrunk.table if job.hits is None else result.hits(shrunk.table, job.hits)
        report = [shrunk.summary, ""]
        if job.hits is not None:
            report += [
                f"{rows.height:,} of {shrunk.table.height:,} rows have an s-value of at most {job.hits:g}.",
                "",
            ]
        report += [summary.preview(rows, rows.height), ""]
        if job.plot is not None:
            plots.save(shrunk.table, shrunk.fit, scratch[job.plot])
            report.append(f"Drew {job.plot}.")
        if job.save is not None:
            saved.write(shrunk.document, scratch[job.save])
            report.append(f"Saved the fit in {job.save}.")
        if job.out is not None:
            report.append(_wrote(job, rows.height) + writing.write([rows], scratch.get(job.out)))
    _print(job, report)


def _apply(job: Job) -> None:
    fit = saved.load(str(job.config))
    if not isinstance(fit, saved.SavedTableFit):
        raise ValueError(
            f"{job.config} is from jaxbayes.fit, and names no columns; use it with jaxbayes.load"
        )
    settings, tally, remark = fit.settings(job.settings), summary.Tally(), ""
    with contextlib.ExitStack() as stack:
        out = stack.enter_context(writing.staged(job.files, job.inputs)).get(str(job.out))
        # The system's temporary folder may be in memory, so what must wait goes beside the result.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=out and out.parent)))
        data = stack.enter_context(reading.in_batches(job.data, job, folder))
        past = stack.enter_context(reading.in_batches(job.history, job, folder)) if job.history else None
        stack.enter_context(running_jax())
        parts = streaming.results(fit, settings, data, past, folder, tally)
        stack.callback(parts.close)
        if job.out is None:
            collections.deque(parts, 0)
        else:
            remark = writing.write(parts, out)
    report = [summary.summarise(fit.describe(settings, tally.groups.total()), tally), ""]
    report += [summary.preview(tally.head, tally.rows), ""]
    _print(job, [*report, _wrote(job, tally.rows) + remark] if job.out else report)


def _wrote(job: Job, rows: int) -> str:
    return f"Wrote {rows:,} rows to {'standard output' if job.out == '-' else job.out}."


def _print(job: Job, report: list[str]) -> None:
    print("\n".join(report).rstrip(), file=sys.stderr if job.out == "-" else sys.stdout)
