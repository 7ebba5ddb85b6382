"""The command line. JAX and Polars load only once the arguments make sense."""

import argparse
import collections
import contextlib
import itertools
import os
import re
import signal
import sys
import tempfile
import textwrap
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jaxbayes
from jaxbayes.tables.models.catalogue import MODELS, checked_settings, model_of
from jaxbayes.tables.models.record import Model
from jaxbayes.tables.options.fields import Option, options
from jaxbayes.tables.options.job import Job, load_config
from jaxbayes.tables.options.schema import READING, Settings
from jaxbayes.tables.pipeline.startup import running_jax
from jaxbayes.tables.wording import suggestion
lazy from jaxbayes.tables.input import files
lazy from jaxbayes.tables.output import summary, writing
lazy from jaxbayes.tables.pipeline import comparison, saved, shrink, streaming

_MISTAKE = 2
_SIGNALLED = 128
_OPTIONS = options(Settings) | options(Job)
_COMPARING = {
    *("data", "model", "method", "columns", "log", "interval_level", "effect"),
    *("noise", "noise_df", "noise_scale"),
    *(name for name, option in _OPTIONS.items() if option.about.section == READING),
}
"""The settings that say what the data are. A config's others are for `fit` alone."""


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
        with _cleaning_up_if_terminated():
            flags.pop("run")(flags)
    except KeyboardInterrupt:
        return _SIGNALLED + signal.SIGINT
    except BrokenPipeError:
        _discard_output()
    except (ValueError, OSError, ModuleNotFoundError) as error:
        print(f"jaxbayes: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return _MISTAKE
    return 0


@contextlib.contextmanager
def _cleaning_up_if_terminated() -> Iterator[None]:
    """SIGTERM would end the process at once, and leave the scratch files."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(_SIGNALLED + number))
            stack.callback(signal.signal, signal.SIGTERM, before)
        yield


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jaxbayes", description=jaxbayes.__doc__)
    parser.add_argument("--version", action="version", version=jaxbayes.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    fit = commands.add_parser(
        "fit",
        help="fit a prior to a table and shrink its rows",
        description="Fit a prior to a table, and give each group its posterior.",
        epilog="models:\n" + "\n".join(f"  {name}\n{_usage(model)}" for name, model in MODELS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
    )
    fit.set_defaults(run=_fit)
    fit.add_argument("--config", metavar="FILE", help="a TOML file with any of these settings; flags win")
    _add_flags(fit, _OPTIONS.values())

    apply = commands.add_parser(
        "apply",
        help="shrink new rows with a saved fit",
        description="Give each group of a table, of any size, its posterior under a saved fit. "
        "The fit's own settings are the defaults.",
        argument_default=argparse.SUPPRESS,
    )
    apply.set_defaults(run=_apply)
    apply.add_argument("saved", metavar="FIT.json", help="what jaxbayes fit --save wrote")
    apply.add_argument("--history", metavar="FILE", help="earlier rows, which count towards DATA's groups")
    _add_flags(apply, (option for option in _OPTIONS.values() if option.about.applies))

    compare = commands.add_parser(
        "compare",
        help="find the prior that best predicts a table's groups",
        description="Give each prior's held-out log score, and the standard error of its gap to the best.",
        argument_default=argparse.SUPPRESS,
    )
    compare.set_defaults(run=_compare)
    compare.add_argument("--config", metavar="FILE", help="a TOML file for jaxbayes fit, to read the data by")
    compare.add_argument(
        "--prior",
        action="append",
        dest="priors",
        metavar="PRIOR",
        help="repeat it (default: all the model's)",
    )
    _add_flags(compare, (option for name, option in _OPTIONS.items() if name in _COMPARING))
    return parser


def _add_flags(command: argparse.ArgumentParser, offered: Iterable[Option]) -> None:
    sections: dict[str | None, Any] = {None: command}
    for option in offered:
        if (title := option.about.section) not in sections:
            sections[title] = command.add_argument_group(title)
        how: dict[str, Any] = {"metavar": option.about.metavar, "dest": option.name}
        if option.kind is bool:
            how = {"action": argparse.BooleanOptionalAction if option.default is None else "store_true"}
        elif option.kind in (tuple, dict):
            how["action"] = "append"
        elif option.flag.startswith("-"):
            how["type"] = option.kind
        else:
            how = {"metavar": option.about.metavar, "nargs": "?"}
        sections[title].add_argument(option.flag, help=option.help, **how)


def _usage(model: Model) -> str:
    """Its columns, priors and methods."""
    whole = [way.roles for way in model.stand_ins if len(way.replaces) > 1]
    numbers = [
        " or ".join(" with ".join(way) for way in model.ways_to_give(role) if way not in whole)
        for role in model.numbers
    ]
    lines = [f"columns: {', '.join([*model.labels, *numbers, *(f'[{role}]' for role in model.optional)])}"]
    lines += [f"or, with --effect: {', '.join(roles)}" for roles in whole]
    for methods, priors in itertools.groupby(model.priors, model.priors.__getitem__):
        lines.append(f"prior {', '.join(priors)}: by {', '.join(methods)}")
    indents: Any = {"initial_indent": " " * 6, "subsequent_indent": " " * 10}
    return "\n".join(textwrap.fill(line, 80, **indents, break_on_hyphens=False) for line in lines)


def _job(flags: dict[str, Any]) -> Job:
    values = load_config(Path(flags["config"])) if "config" in flags else {}
    config, history = flags.pop("config", None) or flags.pop("saved", None), flags.pop("history", None)
    for name in flags.keys() & {name for name, option in _OPTIONS.items() if option.kind is dict}:
        flags[name] = values.get(name, {}) | _pairs(flags[name], _OPTIONS[name])
    return Job.from_values(values | flags, config, history)


def _pairs(texts: list[str], option: Option) -> dict[str, str]:
    """Only a role can be given nothing, which switches it off."""
    pairs = {}
    for text in texts:
        key, sign, pairs[key] = text.partition("=")
        if not (sign if option.name == "columns" else pairs[key]):
            raise ValueError(f"{option.flag} takes {option.about.metavar}, but got {text!r}")
    return pairs


def _fit(flags: dict[str, Any]) -> None:
    job = _job(flags)
    settings = checked_settings(job.settings | ({"ranks": True} if "ranks" in job.panels else {}))
    if job.plot is not None:
        # If matplotlib is absent, this fails now and not after the fit.
        from jaxbayes.tables.plots import canvas, figure  # noqa: F401
    with writing.staged(job.files, job.inputs) as scratch, contextlib.ExitStack() as stack:
        table = files.read(job)
        stack.enter_context(running_jax())
        shrunk = shrink.analyse(table, settings)
        rows = shrunk.table
        report = [shrunk.summary, "", summary.preview(rows, rows.height), ""]
        if job.plot is not None:
            figure.save(shrunk, scratch[job.plot], job.panels, settings.level)
            report.append(f"Drew {job.plot}.")
        if job.save is not None:
            saved.write(shrunk.document, scratch[job.save])
            report.append(f"Saved the fit in {job.save}.")
        if job.out is not None:
            report.append(_wrote(job, rows.height) + writing.write([rows], scratch.get(job.out)))
        _print(job, report)  # before the files take their names, as this can fail too


def _apply(flags: dict[str, Any]) -> None:
    job = _job(flags)
    fit = saved.load(str(job.config))
    if not isinstance(fit, saved.SavedTableFit):
        raise ValueError(
            f"{job.config} is from jaxbayes.fit, and names no columns; use it with jaxbayes.load"
        )
    settings, tally, remark = fit.settings(job.settings), summary.Tally(), ""
    with contextlib.ExitStack() as stack:
        out = stack.enter_context(writing.staged(job.files, job.inputs)).get(str(job.out))
        # The system's temporary folder may be in memory, so scratch files go beside the result.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=out and out.parent)))
        data = stack.enter_context(files.in_batches(job.data, job, folder))
        past = stack.enter_context(files.in_batches(job.history, job, folder)) if job.history else None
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


def _compare(flags: dict[str, Any]) -> None:
    asked, job = flags.pop("priors", ()), _job(flags)
    if unsuited := job.settings.keys() & {"by", "formula", "covariates", "categorical", "trend", "spread"}:
        raise ValueError(f"compare takes one table without covariates, but the config has {min(unsuited)}")
    values = {name: value for name, value in job.settings.items() if name in _COMPARING}
    model = model_of(settings := checked_settings(values))
    names = dict.fromkeys(asked or (name for name in model.priors if settings.method in model.priors[name]))
    candidates = [checked_settings(values | {"prior": name}) for name in names]
    if len(candidates) < 2:
        cause = "--prior names" if asked else f"by {settings.method}, the {settings.model} model has"
        raise ValueError(f"compare needs two priors or more, but {cause} only one")
    table = files.read(job)
    with running_jax():
        _print(job, comparison.report(table, candidates))


def _wrote(job: Job, rows: int) -> str:
    return f"Wrote {rows:,} rows to {'standard output' if job.out == '-' else job.out}."


def _print(job: Job, report: list[str]) -> None:
    stream = sys.stderr if job.out == "-" else sys.stdout
    encoding = getattr(stream, "encoding", None) or "utf-8"
    try:
        print(
            "\n".join(report).rstrip().encode(encoding, "backslashreplace").decode(encoding),
            file=stream,
            flush=True,
        )
    except OSError as error:
        _discard_output()
        if not isinstance(error, BrokenPipeError):  # a reader that has seen enough still gets its files
            raise ValueError(f"cannot print the summary: {error}") from None


def _discard_output() -> None:
    """Python would try to flush it again at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
