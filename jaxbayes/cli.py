"""The command line. JAX and Polars load only once the arguments make sense."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import jaxbayes
from jaxbayes.tables.job import Job, load_config
from jaxbayes.tables.settings import HYPERPRIORS, MODELS, NOISE_DF, NOISES

_MISTAKE = 2


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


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
    add("data", nargs="?", metavar="DATA", help="a CSV, TSV, Parquet or xlsx file, or - for standard input")
    add("--config", metavar="FILE", help="a TOML file with any of these settings; flags win")
    add("--model", help="the kind of data; see below")
    add("--prior", help="the family of the prior (default: the model's first)")
    add("--method", help="how to fit it (default: the model's first)")
    add(
        "--column",
        action="append",
        metavar="ROLE=NAME",
        help="the column for a role, or a number for all rows",
    )
    add("--level", type=float, help="the probability that an interval holds (default: 0.95)")
    add("--out", metavar="RESULT", help="write all rows to such a file, or - for standard output")
    add("--plot", metavar="FILE", help="draw the result in a PNG, SVG or PDF file")

    add = fit.add_argument_group("reading the data").add_argument
    add("--separator", metavar="CHAR", help="between fields (default: the header's , ; | or tab)")
    add("--decimal", metavar="CHAR", help="the decimal mark (default: , between semicolons, else .)")
    add("--skip-rows", type=int, metavar="N", help="lines above the header (default: 0)")
    add("--encoding", help="of the text (default: utf-8)")
    add("--sheet", metavar="NAME", help="of a workbook (default: the first)")

    add = fit.add_argument_group("covariates and two-stage priors").add_argument
    add("--covariate", action="append", dest="covariates", metavar="NAME", help="a column to regress on")
    add("--categorical", action="append", metavar="NAME", help="a covariate whose numbers are only labels")
    add("--hyperprior", help=f"on the prior's spread: {', '.join(HYPERPRIORS)} (default: the first)")
    add("--hyperprior-scale", type=float, metavar="SCALE", help="of a half-cauchy or half-normal")

    add = fit.add_argument_group("the location model").add_argument
    add("--noise", help=f"the shape of the errors: {', '.join(NOISES)} (default: the first)")
    add("--noise-df", type=float, metavar="DF", help=f"of student-t noise (default: {NOISE_DF:g})")
    add("--noise-scale", type=float, metavar="SCALE", help="(default: fitted)")

    add = fit.add_argument_group("the credibility model").add_argument
    add("--nest", action="append", metavar="NAME", help="a level above the groups; repeat it, top first")
    add("--intercept", metavar="PLACE", help="of a credibility regression: origin (default) or barycentre")
    add("--at", action="append", metavar="NAME=VALUE", help="a covariate's value at which to predict")
    return parser


def _job(flags: dict[str, Any]) -> Job:
    values = load_config(Path(flags["config"])) if "config" in flags else {}
    columns = values.get("columns", {}) | _pairs(flags.pop("column", []), "--column takes ROLE=NAME")
    at = values.get("at", {}) | _pairs(flags.pop("at", []), "--at takes NAME=VALUE")
    return Job.from_values(values | flags | {"columns": columns, "at": at})


def _pairs(texts: list[str], usage: str) -> dict[str, str]:
    pairs = {}
    for text in texts:
        key, _, pairs[key] = text.partition("=")
        if not pairs[key]:
            raise ValueError(f"{usage}, but got {text!r}")
    return pairs


def _fit(job: Job) -> None:
    from jaxbayes.tables import reading, writing

    if job.plot is not None:
        from jaxbayes.tables import plots  # fails now, and not after the fit, if matplotlib is absent
    with writing.staged(job) as scratch, warnings.catch_warnings():
        table = reading.read(job)
        _keep_compiled_code()
        from jaxbayes.tables.shrink import analyse
        from jaxbayes.tables.summary import summarise

        warnings.simplefilter("ignore", jaxbayes.NumericalWarning)  # the summary says it
        analysis = analyse(table, job.settings)
        report = [summarise(analysis, table.notes), ""]
        if job.plot is not None:
            plots.save(analysis.table, analysis.fit, scratch[job.plot])
            report.append(f"Drew {job.plot}.")
        if job.out is not None:
            remark = writing.write(analysis.table, scratch.get(job.out))
            place = "standard output" if job.out == "-" else job.out
            report.append(f"Wrote {analysis.table.height:,} rows to {place}.{remark}")
    print("\n".join(report).rstrip(), file=sys.stderr if job.out == "-" else sys.stdout)


def _keep_compiled_code() -> None:
    """Compiling is most of the time that a small file takes, so reuse it between runs."""
    import jax

    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxbayes"
        jax.config.update("jax_compilation_cache_dir", str(cache))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    warnings.filterwarnings("ignore", message="Error (reading|writing) persistent compilation cache")
