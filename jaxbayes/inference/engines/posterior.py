"""What every posterior offers, whichever engine computes it."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.layout import select_rows
from jaxbayes.core.precision import ArrayLike, cached, cached_as_is
from jaxbayes.core.records import describe, integers, on_host, static
from jaxbayes.core.status import Status, warn_if_unreliable
from jaxbayes.core.summaries import RowValues, row_method, row_property
from jaxbayes.distributions import Distribution, InverseGamma
from jaxbayes.likelihoods import Likelihood
from jaxbayes.numerics.elementary import log_sum_exp
from jaxbayes.numerics.support import Support
from jaxbayes.numerics.tails import running_mean
lazy from jaxbayes import decisions
lazy from jaxbayes.decisions.total import term_weights
lazy from jaxbayes.inference.bayes import joint


class Posterior(Distribution):
    """The distribution of each row's parameter, given that row's data.

    Summaries are computed when they are first asked for. A posterior can serve as a prior. It has a
    `len`, and takes NumPy's indices on the axes of its rows.

    Attributes:
        data: the rows.
        prior: what they updated.

    Example:
        >>> post = jb.posterior(likelihoods.Normal([-2, 0, 4], se=1), dist.Normal())
        >>> post.mean, post.exceeds(0).round(2)
        (array([-1.,  0.,  2.]), array([0.08, 0.5 , 1.  ]))
        >>> post[2].interval(0.9)[0].round(2).item()
        0.84
    """

    data: Likelihood
    prior: Distribution
    fit_status: jax.Array = integers()
    engine_for: Callable[..., Posterior] = static()
    """`uncomputed_posterior`, for further data and for a mixture's components."""

    documented = (
        "credibility data distribution exceeds expected_loss hits lfdr lfsr log_lfsr log_marginal "
        "log_predictive moderated predictive_moments prior prior_mean q_value ranks s_value status total"
    )

    @row_property
    def log_marginal(self) -> jax.Array:
        """The log density of each row's data, with the parameter integrated out."""
        return xp.where(self.invalid, np.nan, xp.where(self.data.absent, 0, self._log_marginal()))

    @row_property
    def credibility(self) -> jax.Array:
        """The weight that the mean gives to the row's own data, or NaN if it is not linear in them."""
        return xp.where(self.invalid, np.nan, self._credibility())

    @row_property
    def prior_mean(self) -> jax.Array:
        """What each row is shrunk towards."""
        return self._unless_invalid(xp.broadcast_to(self.prior.mean, self.batch_shape + self.event_shape))

    @row_property
    def status(self) -> jax.Array:
        """Each row's `Status` flags, including those of the fit that gave the prior."""
        return self._with_flags(self._status())

    @row_method
    def exceeds(self, threshold: ArrayLike) -> jax.Array:
        """The probability of a value above the threshold."""
        return self._unless_invalid(xp.minimum(xp.exp(self._sides(xp.asarray(threshold)).above), 1))

    def total(self, weights: ArrayLike = 1.0) -> decisions.Total:
        """The distribution of Σ wᵢ θᵢ over all rows, and so of any contrast. Vectors sum by component."""
        return joint.total_of(self, term_weights(weights, self.batch_shape, self.event_shape))

    @cached_as_is
    def ranks(self) -> decisions.Ranks:
        """The distribution of each row's rank among all rows, where 1 is the largest."""
        return joint.ranks_of(self)

    def hits(self, threshold: ArrayLike | None = None, side: str = "both") -> decisions.Hits:
        """Claims that rows lie "above" or "below" a threshold, which by default is the population's mean."""
        threshold = decisions.population_mean(self.prior) if threshold is None else threshold
        return decisions.Hits.of(self, threshold, side)

    def expected_loss(self, threshold: ArrayLike | None = None, side: str = "above") -> jax.Array:
        """E max(t - θ, 0): the cost of acting as if θ were above t. For "below" it is E max(θ - t, 0)."""
        threshold = decisions.population_mean(self.prior) if threshold is None else threshold
        return decisions.expected_loss(self, threshold, side)

    @row_property
    def lfdr(self) -> jax.Array:
        """The local false discovery rate: the probability of exactly zero."""
        return xp.exp(self.log_error_rates(0.0)[0])

    @row_property
    def log_lfsr(self) -> jax.Array:
        """The log of `lfsr`, which still ranks the rows where that underflows."""
        return self.log_error_rates(0.0)[1]

    @row_property
    def lfsr(self) -> jax.Array:
        """The local false sign rate: the probability that the likelier sign is wrong, as it is at zero."""
        return xp.exp(self.log_lfsr)

    @property
    def s_value(self) -> jax.Array:
        """The expected share of wrong signs among all the values whose `lfsr` is at most this one's."""
        return self._among_all("_s_value")

    @property
    def q_value(self) -> jax.Array:
        """The expected share of zeros among all the values whose `lfdr` is at most this one's."""
        return self._among_all("_q_value")

    def linear_form(self) -> tuple[jax.Array, jax.Array]:
        """`credibility` and `prior_mean`, which may cost less together."""
        return self.credibility, self.prior_mean

    @row_method
    def log_error_rates(self, null: ArrayLike) -> tuple[jax.Array, jax.Array]:
        """The logs of `lfdr` and `lfsr` about a null value, which cost no more together."""
        below, at, above = self._sides(xp.asarray(null))
        wrong = log_sum_exp(xp.stack(xp.broadcast_arrays(at, xp.minimum(below, above))), 0)
        return self._unless_invalid(xp.minimum(at, 0)), self._unless_invalid(xp.minimum(wrong, 0))

    def completed(self) -> Posterior:
        """The same, with whatever its summaries share computed."""
        return self

    def marginal_alone(self) -> tuple[jax.Array, jax.Array]:
        """`log_marginal` and the flags that concern it, which may cost less than the moments too."""
        return self.log_marginal, self.status if self.approximate else self.fit_status

    @row_method
    def predictive_moments(self, noise: Distribution) -> tuple[jax.Array, jax.Array]:
        """The mean and variance of a further observation that has this noise added (X7)."""
        return self.mean + noise.mean, self.variance + noise.variance

    @property
    def distribution(self) -> Distribution:
        """The posterior as a named distribution, where it is one."""
        return self

    @row_property
    def moderated(self) -> Distribution:
        """For variances: the `InverseGamma` under which 1 / σ² has its posterior mean and variance.

        Its `centre` and `df` are what limma calls the moderated variance and its degrees of freedom.
        """
        return self._moderated()

    def log_predictive(self, new_data: Likelihood) -> jax.Array:
        """The log density of further data on the same groups (X7)."""
        values, status = self.engine_for(new_data, self).marginal_alone()
        warn_if_unreliable(status)
        return values

    @property
    def invalid(self) -> jax.Array:
        return self.data.invalid | self.prior.invalid

    @property
    def support(self) -> Support:
        return self.prior.support

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self.data.event_shape

    @property
    def approximate(self) -> bool:
        """Whether the results come from quadrature, and so may miss their tolerance."""
        return False

    def __repr__(self) -> str:
        return describe("Posterior", {"mean": self.mean, "sd": self.sd, "status": self.status})

    def __len__(self) -> int:
        if not self.batch_shape:
            raise TypeError("the posterior of one row has no length")
        return self.batch_shape[0]

    def __getitem__(self, index: Any) -> Self:
        rows = select_rows(self, index)
        vars(rows)["_selected_from"] = self, copy.deepcopy(index) if on_host(index) else index
        return rows

    def __iter__(self) -> Iterator[Self]:
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> bool:
        return True

    def __array__(self, *_: object, **__: object) -> NoReturn:
        """NumPy would otherwise take it for a sequence, and index every row."""
        raise TypeError("a posterior is not an array; use a summary, such as its mean")

    @cached
    def _s_value(self) -> jax.Array:
        return running_mean(self.lfsr)

    @cached
    def _q_value(self) -> jax.Array:
        return running_mean(self.lfdr)

    def _among_all(self, name: str) -> jax.Array:
        """A summary that ranks the rows, and so needs those that an index has left out."""
        if "_selected_from" not in vars(self):
            return getattr(self, name)
        whole, index = vars(self)["_selected_from"]
        return select_rows(RowValues(whole._among_all(name), len(self.event_shape)), index).values

    def _with_flags(self, flags: jax.Array) -> jax.Array:
        return xp.where(
            self.invalid, np.int32(Status.INVALID), self.fit_status | self.data.row_status() | flags
        )

    def _moderated(self) -> Distribution:
        return inverse_gamma(self.distribution)

    def _log_marginal(self) -> jax.Array:
        raise NotImplementedError

    def _credibility(self) -> jax.Array:
        return xp.full((), np.nan, jax.tree.leaves(self.data)[0].dtype)

    def _status(self) -> jax.Array:
        raise NotImplementedError


def inverse_gamma(posterior: Distribution) -> InverseGamma:
    """The same, or an error if it is of another kind."""
    if not isinstance(posterior, InverseGamma):
        raise TypeError("only variances under an InverseGamma prior can be moderated")
    return posterior
