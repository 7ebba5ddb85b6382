"""Track a moving target through a sensor that now and then reports nonsense.

Two filters learn their noise and their dynamics from one track, by their log likelihood. They are
then scored against the true positions of another.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxbayes as jb
from jaxbayes import distributions as dist


def simulate(seed, times=300):
    """True positions, and readings of which 10% are wild and 5% are missing."""
    rng = np.random.default_rng(seed)
    position = rng.normal(0, 0.1, times).cumsum().cumsum()
    readings = rng.normal(position, np.where(rng.random(times) < 0.1, 20, 1))
    return position, np.where(rng.random(times) < 0.05, np.nan, readings)


def track(log_params, noise, readings):
    """The state is the position and the velocity."""
    acceleration, *noise_params = jnp.exp(log_params)
    return jb.robust_filter(
        readings,
        noise(*noise_params),
        dist.MultivariateNormal([0, 0], np.eye(2)),
        transition=[[1, 1], [0, 1]],
        process_covariance=acceleration**2 * jnp.ones((2, 2)),
        design=[1, 0],
    )


def held_out_error(noise, log_params):
    """Train a filter on one track, and give its root mean squared error on another."""
    optimizer = optax.adam(0.15)

    def loss(log_params, readings):
        filtered = track(log_params, noise, readings)
        return -filtered.log_likelihood, filtered.mean[:, 0]

    @jax.jit
    def step(log_params, state, readings):
        gradient, estimate = jax.grad(loss, has_aux=True)(log_params, readings)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(log_params, updates), state, estimate

    (_, training), (position, readings) = simulate(0), simulate(1)
    state = optimizer.init(log_params)
    for _ in range(60):
        log_params, state, _ = step(log_params, state, training)
    *_, estimate = step(log_params, state, readings)
    return float(np.sqrt(np.mean((estimate - position) ** 2)))


def main():
    kalman = held_out_error(lambda scale: dist.Normal(0, scale), jnp.zeros(2))
    robust = held_out_error(lambda scale, df: dist.StudentT(df, 0, scale), jnp.zeros(3))
    print(f"Error in position on a new track: Kalman filter {kalman:.2f}, robust filter {robust:.2f}")
    return kalman, robust


if __name__ == "__main__":
    main()
