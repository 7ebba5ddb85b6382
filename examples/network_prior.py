"""An Equinox network predicts each row's prior from its covariates, and learns through `log_marginal`.

It never sees a true rate. On new rows, its posterior means are scored against those under one
prior for all rows.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import likelihoods


def simulate(seed, rows=4000):
    """Covariates, click counts and true rates. One covariate sets the prior's mean, and one its spread."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (rows, 2))
    mean, strength = 0.3 + 0.2 * np.sin(4 * x[:, 0]), np.exp(3.5 + 1.5 * x[:, 1])
    rate, views = rng.beta(mean * strength, (1 - mean) * strength), rng.integers(1, 30, rows)
    return x, likelihoods.Binomial(rng.binomial(views, rate), views), rate


def prior(network, x):
    alpha, beta = jnp.exp(jax.vmap(network)(x)).T
    return dist.Beta(alpha, beta)


def train(x, data):
    network = eqx.nn.MLP(2, 2, width_size=16, depth=1, activation=jnp.tanh, key=jax.random.key(0))
    optimizer = optax.adam(0.05)

    @eqx.filter_jit
    def step(network, state, x, data):
        gradient = eqx.filter_grad(lambda network: -jb.log_marginal(data, prior(network, x)).mean())(network)
        updates, state = optimizer.update(gradient, state)
        return eqx.apply_updates(network, updates), state

    state = optimizer.init(eqx.filter(network, eqx.is_array))
    for _ in range(300):
        network, state = step(network, state, x, data)
    return network


def main():
    (x, data, _), (new_x, new_data, rate) = simulate(0), simulate(1)
    posteriors = (
        jb.fit(data, dist.Beta, method="ml").apply(new_data),
        jb.posterior(new_data, prior(train(x, data), new_x)),
    )
    shared, learned = (float(np.sqrt(np.mean((rows.mean - rate) ** 2))) for rows in posteriors)
    print(f"Error in the rates of new rows: one prior {shared:.3f}, the network's priors {learned:.3f}")
    return shared, learned


if __name__ == "__main__":
    main()
