"""What the pipeline needs to know about a kind of data."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

lazy import polars as pl

from jaxbayes.tables.options.schema import LEARNED, Settings
lazy from jaxbayes import likelihoods
lazy from jaxbayes.tables.input.columns import Columns
lazy from jaxbayes.tables.models.pooling import Groups
lazy from jaxbayes.tables.models.predictive import Prediction

# An alias is not evaluated, so these import nothing.
type Convert = Callable[[Columns, Settings], dict[str, pl.Series]]
type Caveats = Callable[[pl.DataFrame], list[str]]
type Pool = Callable[[Columns, Settings, list[str] | None], Groups]
type Review = Callable[[Columns, Settings], Columns]
type Predict = Callable[[pl.DataFrame, Settings], Prediction]

HYPERPRIOR_OPTIONS = ("hyperprior", "hyperprior_scale")
TWO_STAGE_OPTIONS = (*HYPERPRIOR_OPTIONS, "covariates", "categorical", "trend", "spread", "predict", "at")
LAYOUT_OPTIONS = ("null_penalty", "mode", "fit_mode", "components")
VECTOR_LAYOUT_OPTIONS = ("principal_components", "fit_correlation")
HEAVY_TAILED = ("student-t", "cauchy", "laplace", "horseshoe")
METHODS = ("bayes", "ml")


class StandIn(NamedTuple):
    """Roles from which some of a model's own numbers follow. `--column` asks for them."""

    roles: tuple[str, ...]
    replaces: tuple[str, ...]
    convert: Convert
    is_offered: Callable[[Settings, Collection[str]], bool] = lambda settings, header: False
    """Whether columns that only have the roles' names will do, given all the folded names."""
    caveats: Caveats = lambda rows: []
    """What the summary should say about the converted rows."""


class Shape(NamedTuple):
    """A parameter that all rows share, and that sets their noise."""

    is_discrete: bool
    unit: Callable[[float], float] = lambda shape: 1.0
    """The reported value over the likelihood's parameter."""


class Model(NamedTuple):
    """One `--model`."""

    numbers: tuple[str, ...]
    priors: Mapping[str, tuple[str, ...]]
    """Each with its methods. Defaults come first."""
    predict: Predict
    """From rows beside their groups' estimates, to the expected value and a predictive interval."""
    pool: Pool | None
    """From rows to groups, perhaps with the components of a saved fit. None if the estimator takes rows."""
    labels: tuple[str, ...] = ()
    """The labels that it requires: `group`, and perhaps a vector's component. Any model accepts `group`."""
    optional: tuple[str, ...] = ()
    """Numbers that it reads if they are there. `cov_*` stands for every name that starts so."""
    stand_ins: tuple[StandIn, ...] = ()
    options: tuple[str, ...] = ()
    """The settings that it takes, beyond those of every model."""
    complete: Callable[[Settings], Settings] = lambda settings: settings
    """Its own defaults, and checks of its settings."""
    review: Review = lambda columns, settings: columns
    """Its own checks of a whole table that is to be fitted."""
    advice: str = ""
    """What else to try if a column is absent."""

    likelihood: str = ""
    """The name of its likelihood's class, if a group's rows pool into one row of that class."""
    from_raw: Callable[[Any, Any, Any], tuple[Any, Any]] = lambda raw, weight, shape: (raw, weight)
    """That class's arguments, from a group's raw estimate, its weight and the model's shape."""
    shape: Shape | None = None
    no_data: float = float("nan")
    """A number that adds nothing to its group."""
    prior_names: Mapping[str, str] = {}
    """The families of those priors that go by a shorter name."""
    batched: Mapping[str, int] = {}
    """For each method, how many groups a slice may have for a vmapped call to be quicker."""

    link: str = "mean"
    """What covariates move, for the summary."""
    has_proper_hyperprior: bool = False
    """Whether the default hyperprior integrates to one, so that the log evidence can be compared."""

    @property
    def roles(self) -> tuple[str, ...]:
        """Every role that a column can play, but for the stand-ins."""
        return (*(self.labels or ("group",) * (self.pool is not None)), *self.numbers, *self.optional)

    @property
    def stand_in_roles(self) -> tuple[str, ...]:
        """The other roles."""
        return tuple(role for way in self.stand_ins for role in way.roles)

    @property
    def is_vector(self) -> bool:
        """Whether a group has several values."""
        return len(self.labels) > 1

    @property
    def has_noise_scale(self) -> bool:
        """Whether the rows have no errors of their own, and share a scale."""
        return "noise_scale" in self.options

    def has_plain_prior(self, settings: Settings) -> bool:
        """Whether the prior is the default, without covariates."""
        return settings.prior == next(iter(self.priors)) and not settings.covariates

    def has_error_rates(self, settings: Settings) -> bool:
        """Whether the result has `lfsr` and the other error rates, which need a null value."""
        return settings.prior in LEARNED and "mode" in self.options

    def ways_to_give(self, role: str) -> list[tuple[str, ...]]:
        """The role, and the roles of each stand-in for it."""
        return [(role,), *(way.roles for way in self.stand_ins if role in way.replaces)]

    def given_as(self, role: str, settings: Settings, header: Collection[str] = ()) -> tuple[str, ...]:
        """The way that the settings name, or else one that the header offers, or else the role itself."""
        named = [way for way in self.ways_to_give(role) if settings.columns.keys() & way]
        if len(named) > 1:
            raise ValueError(f"name a column for {named[0][0]} or for {named[1][0]}, not both")
        offered = [x.roles for x in self.stand_ins if role in x.replaces and x.is_offered(settings, header)]
        return (named or offered or [(role,)])[0]

    def displaced_by(self, roles: Collection[str]) -> set[str]:
        """The roles of the other ways to give what these give."""
        ways = [self.ways_to_give(number) for number in self.numbers]
        touched = [way for each in ways if any({*roles} & {*way} for way in each) for way in each]
        return {role for way in touched if not {*roles} & {*way} for role in way}

    def has_role(self, role: str) -> bool:
        """Whether `--column` can name it."""
        return role in (*self.roles, *self.stand_in_roles) or self.wildcard_covers(role)

    def can_do_without(self, role: str) -> bool:
        """Whether the role may be switched off."""
        return role in self.optional or self.wildcard_covers(role) or (role == "group" and not self.labels)

    def wildcard_covers(self, role: str) -> bool:
        """Whether the role is one of a series, such as cov_2."""
        return any(role.startswith(known[:-1]) for known in self.optional if known.endswith("*"))

    def data_of(self, raw: Any, weight: Any, shape: Any) -> likelihoods.Likelihood:
        """The data of groups that have these raw estimates and weights."""
        return getattr(likelihoods, self.likelihood)(*self.from_raw(raw, weight, shape))

    def unit(self, shape: Any) -> float:
        """The reported value over the likelihood's parameter."""
        return self.shape.unit(float(shape)) if self.shape and shape is not None else 1.0
