"""Differentiate a forecast's loss through `fit`, to learn how far to trust reported standard errors.

Each day has its own prior, fitted to that day's estimates. Their errors are understated, by an
amount that depends on the source. The loss compares the posterior means with later outcomes.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import likelihoods

SOURCE = np.arange(60) % 3
UNDERSTATEMENT = np.array([1.0, 2.0, 4.0])


def simulate(seed, days=100):
    """Estimates, their reported errors, and later outcomes, each of shape (days, rows)."""
    rng = np.random.default_rng(seed)
    effect = rng.normal(rng.normal(0, 3, (days, 1)), rng.uniform(1, 2, (days, 1)), (days, len(SOURCE)))
    se = rng.uniform(0.5, 1, effect.shape)
    return rng.normal(effect, se * UNDERSTATEMENT[SOURCE]), se, rng.normal(effect, 0.3)


def loss(log_factors, estimate, se, outcome):
    def forecast(estimate, se):
        data = likelihoods.Normal(estimate, se * jnp.exp(log_factors)[SOURCE])
        return jb.fit(data, dist.Normal, method="reml").posterior().mean

    return jnp.mean((jax.vmap(forecast)(estimate, se) - outcome) ** 2)


def main():
    training, held_out = simulate(0), simulate(1)
    optimizer, log_factors = optax.adam(0.05), jnp.zeros(3)

    @jax.jit
    def step(log_factors, state, days):
        value, gradient = jax.value_and_grad(loss)(log_factors, *days)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(log_factors, updates), state, value

    state = optimizer.init(log_factors)
    before = float(step(log_factors, state, held_out)[2])
    for _ in range(80):
        log_factors, state, _ = step(log_factors, state, training)
    after = float(step(log_factors, state, held_out)[2])
    print(f"Factors on the errors: {np.exp(log_factors).round(1)}; the truth is {UNDERSTATEMENT}")
    print(f"Squared error on new days: errors as reported {before:.2f}, as learned {after:.2f}")
    return before, after


if __name__ == "__main__":
    main()
