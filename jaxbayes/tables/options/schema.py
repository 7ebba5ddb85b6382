"""One schema for the flags, a config's keys, `shrink`'s arguments and a saved fit's settings."""

from functools import partial
from typing import Annotated, Any

import msgspec

from jaxbayes.tables.options.fields import Count, Flag, NonNegative, Number, Positive, Probability, Texts
lazy from jaxbayes.inference.mixed.formula import parse

CENTRED = ("point-normal", "point-laplace", "adaptive")
LEARNED = (*CENTRED, "nonparametric")
HYPERPRIORS = ("strawderman", "uniform-shrinkage", "flat", "half-cauchy", "half-normal")
NOISES = ("student-t", "normal", "cauchy", "laplace", "logistic")
COMPONENTS = ("normal", "uniform", "half-uniform")
EFFECTS = (
    "difference",
    "lift",
    "log-risk-ratio",
    "log-odds-ratio",
    "log-mean-ratio",
    "standardised-difference",
)
SIDES = ("both", "above", "below")
DECISION_OPTIONS = ("threshold", "hits", "against_mean", "side", "loss", "ranks", "top", "total")
NOISE_DF = 4.0

READING = "reading the data"
_shared = partial(Flag, applies=True)
_decision = partial(Flag, section="decisions", applies=True, saved=False)
_prior = partial(Flag, section="covariates and two-stage priors")
_learned = partial(Flag, section="adaptive, point-normal and point-laplace priors")
_normal = partial(Flag, section="the normal model")
_mixed = partial(Flag, section="mixed models")
_shape = partial(Flag, section="the gamma and negative-binomial models")
_location = partial(Flag, section="the location model")
_credibility = partial(Flag, section="the credibility model")


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """How to analyse a table. `checked_settings` fills in the prior and the method."""

    model: Annotated[str, Flag("the kind of data")]
    prior: Annotated[str, Flag("the family of the prior (default: the model's first)")] = ""
    method: Annotated[str, Flag("how to fit it (default: the prior's first)")] = ""
    columns: Annotated[
        dict[str, str | int | float | None],
        _shared(
            "the column that has a role; or one number for all rows, or none",
            "ROLE=NAME",
            spelling="--column",
        ),
    ] = {}
    level: Annotated[Probability, _shared("the level of the intervals (default: 0.95)")] = 0.95
    threshold: Annotated[Number | None, _shared("add the probability of exceeding this value", "X")] = None
    by: Annotated[str | None, Flag("a column, each of whose values gets a fit of its own", "NAME")] = None
    keep: Annotated[Texts, _shared("a column to copy to the result", "NAME", saved=False)] = ()
    per_row: Annotated[
        bool, _shared("give the input's rows, with their estimates and predictive intervals", saved=False)
    ] = False
    at: Annotated[dict[str, Any], _shared("a covariate's value at which to predict", "NAME=VALUE")] = {}

    missing: Annotated[Texts, _shared("a word that stands for a missing number", "WORD", READING)] = ()
    all_rows: Annotated[
        bool,
        _shared(
            "take every row as data, even one that looks like a total or a note", section=READING, saved=False
        ),
    ] = False

    hits: Annotated[
        Probability | None,
        _decision("list only the rows that pass the threshold, at this false sign rate", "RATE"),
    ] = None
    against_mean: Annotated[bool, _decision("measure hits and losses from the population's mean")] = False
    side: Annotated[
        str | None, _decision("the side of the threshold that is of interest: {}", choices=SIDES)
    ] = None
    loss: Annotated[bool, _decision("add the expected loss from acting on each row")] = False
    ranks: Annotated[bool, _decision("add each row's rank, and its probability of being best")] = False
    top: Annotated[
        Positive | None, _decision("add the probability of being in this number or share at the top", "K")
    ] = None
    total: Annotated[
        Texts, _decision("sum the values with a column's weights, or over all or hits", "NAME", applies=False)
    ] = ()

    covariates: Annotated[Texts, _prior("a column to regress on", "NAME", spelling="--covariate")] = ()
    categorical: Annotated[Texts, _prior("a covariate whose numbers are only labels", "NAME")] = ()
    trend: Annotated[Texts, _prior("a covariate whose effect is a smooth curve", "NAME")] = ()
    spread: Annotated[Texts, _prior("a covariate that moves the prior's spread too", "NAME")] = ()
    predict: Annotated[bool, _prior("add a row for a new group; --at implies it", saved=False)] = False
    hyperprior: Annotated[
        str | None, _prior("on the prior's spread: {} (default: depends on the model)", choices=HYPERPRIORS)
    ] = None
    hyperprior_scale: Annotated[Positive | None, _prior("of a half-cauchy or half-normal", "SCALE")] = None

    mode: Annotated[Number | None, _learned("where the point mass is (default: 0)", "X")] = None
    fit_mode: Annotated[bool, _learned("estimate the mode instead")] = False
    null_penalty: Annotated[
        NonNegative | None, _learned("how many null pseudo-observations adaptive adds (default: 9)", "N")
    ] = None
    components: Annotated[str | None, _learned("of adaptive: {}", "KIND", choices=COMPONENTS)] = None
    principal_components: Annotated[
        Count | None, _learned("learn this many patterns across outcomes", "N")
    ] = None
    fit_correlation: Annotated[
        bool, _learned("estimate the correlation of the outcomes' errors from the null rows")
    ] = False

    formula: Annotated[str | None, _mixed("in lme4's notation, such as 'y ~ x + (1 | school)'", "TEXT")] = (
        None
    )
    solver: Annotated[
        str | None,
        _mixed("{} (default: chosen from the design)", choices=("exact", "iterative"), saved=False),
    ] = None
    power: Annotated[Positive | None, _mixed("of a tweedie model's variance (default: fitted)", "P")] = None

    influence: Annotated[bool, _normal("add each study's influence on the pooled effect", saved=False)] = (
        False
    )
    log: Annotated[
        bool | None, _normal("the estimates are ratios: shrink their logs. With a formula, give ratios")
    ] = None
    interval_level: Annotated[
        Probability | None, _normal("of the given lower and upper (default: 0.95)", "LEVEL")
    ] = None
    effect: Annotated[str | None, _normal("compare two arms in each row by: {}", choices=EFFECTS)] = None

    shape: Annotated[Positive | None, _shape("of one claim, or one unit of exposure (default: fitted)")] = (
        None
    )

    noise: Annotated[str | None, _location("the shape of the errors: {}", choices=NOISES)] = None
    noise_df: Annotated[Positive | None, _location(f"of student-t noise (default: {NOISE_DF:g})", "DF")] = (
        None
    )
    noise_scale: Annotated[Positive | None, _location("of the errors (default: fitted)", "SCALE")] = None

    nest: Annotated[Texts, _credibility("a level above the groups; repeat it, top first", "NAME")] = ()
    intercept: Annotated[
        str | None, _credibility("of a regression: {}", "PLACE", choices=("origin", "barycentre"))
    ] = None

    @property
    def given(self) -> dict[str, Any]:
        """The settings that differ from their defaults."""
        values = msgspec.structs.asdict(self).items()
        return {name: value for name, value in values if value != getattr(_DEFAULTS, name)}

    @property
    def is_two_stage(self) -> bool:
        """Whether the fit is a posterior of a few hyperparameters."""
        return self.method == "bayes" and self.prior not in LEARNED

    @property
    def factors(self) -> list[str]:
        """The columns that the formula takes as labels."""
        return parse(self.formula).label_columns if self.formula else []

    @property
    def summands(self) -> list[str]:
        """The columns that hold the weights of totals."""
        return [name for name in self.total if name not in ("all", "hits")]

    def replace(self, **changes: Any) -> Settings:
        """A copy with other values, unchecked."""
        return msgspec.structs.replace(self, **changes)

    def for_compiling(self) -> Settings:
        """Hashable, and without the names of columns, so that tables share compiled code."""
        return self.replace(columns=(), at=(), by=None, keep=(), missing=(), all_rows=False)


_DEFAULTS = Settings(model="")


def means_none(name: str | float | None) -> bool:
    """Whether `--column` gives this to switch a role off."""
    return str(name).strip().lower() in ("", "none")
