"""Successes out of a number of trials."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import distributions, families
from jaxbayes.distributions.centred import Hyper
from jaxbayes.families.likelihood import ExponentialLikelihood
from jaxbayes.numerics.checks import Rule, amount
from jaxbayes.numerics.precision import ArrayLike
from jaxbayes.numerics.special import log_beta_binomial, log_gamma_poisson

# A table's terms cancel like gammaln's, so larger counts are summed row by row.
_LARGEST_TABULATED = 10**6


class Binomial(ExponentialLikelihood):
    """successes ~ Binomial(trials, probability). The parameter is the probability."""

    successes: jax.Array
    trials: jax.Array

    family = families.binomial
    form = distributions.Beta

    def __init__(self, successes: ArrayLike, trials: ArrayLike) -> None:
        self._store(successes=successes, trials=trials)

    def rules(self) -> list[Rule]:
        return [
            amount("successes", self.successes),
            amount("trials", self.trials),
            Rule("successes", "not exceed trials", self.successes, self.successes > self.trials),
        ]

    def statistics(self) -> tuple[jax.Array, jax.Array]:
        return self.successes, self.trials

    def log_marginal(self, hyper: Hyper) -> jax.Array:
        shares = hyper.centre, 1 - hyper.centre
        return log_beta_binomial(self.successes, self.trials - self.successes, shares, hyper.dispersion)

    @property
    def informs_dispersion(self) -> jax.Array:
        return self.trials > 1

    def tabulate(self, weights: np.ndarray) -> tuple["CountTable", np.ndarray] | None:
        successes, trials = (np.asarray(x) for x in (self.successes, self.trials))
        if not (used := weights > 0).all():
            successes, trials, weights = successes[used], trials[used], weights[used]
        if not 0 < trials.max(initial=0) <= _LARGEST_TABULATED:
            return None
        hits, attempts = successes.astype(np.intp), trials.astype(np.intp)
        if (hits != successes).any() or (attempts != trials).any():
            return None
        tables = [np.bincount(counts, weights) for counts in (hits, attempts - hits, attempts)]
        seen = [np.flatnonzero(table) for table in tables]
        side = np.repeat([1.0, -1.0, 0.0], [len(counts) for counts in seen])
        frequency = np.concatenate([table[counts] for table, counts in zip(tables, seen, strict=True)])
        size = np.full_like(side, np.average(seen[2], weights=tables[2][seen[2]]))
        table = CountTable(np.concatenate(seen).astype(float), size, side)
        return table, np.where(side == 0, -frequency, frequency)

    def _mean_for_variance(self, hyper: Hyper) -> jax.Array:
        # The variance is symmetric about one half, and 1 - mean would round a small complement away.
        failures = self.replace(successes=self.trials - self.successes)
        mean = self.posterior_mean(hyper)
        return jnp.where(mean <= 0.5, mean, failures.posterior_mean(hyper._replace(centre=1 - hyper.centre)))


class CountTable(ExponentialLikelihood):
    """The factors of a beta-binomial likelihood, each of which depends on one count alone."""

    count: jax.Array
    size: jax.Array
    side: jax.Array
    """1 for a count of successes, -1 for one of failures, 0 for one of trials."""

    form = distributions.Beta

    def statistics(self) -> tuple[jax.Array, jax.Array]:
        return self.count, self.size

    def log_marginal(self, hyper: Hyper) -> jax.Array:
        share = jnp.where(self.side > 0, hyper.centre, jnp.where(self.side < 0, 1 - hyper.centre, 1))
        return log_gamma_poisson(self.count, self.size, share, hyper.dispersion)
