"""NumPyro samples a prior's hyperparameters, with the group effects integrated out by `log_marginal`.

NUTS explores three numbers however many groups there are, and meets no funnel. The rates are then
scored by how well they predict each group's next period.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.infer import MCMC, NUTS

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import likelihoods


def simulate(groups=1000):
    """Machines whose failure rates rise with age: their ages, exposures, and counts in two periods."""
    rng = np.random.default_rng(0)
    age, exposure = rng.uniform(0, 2, groups), rng.uniform(0.2, 3, groups)
    rate = rng.gamma(6, (1 + age**2) / 6)
    return age, exposure, *rng.poisson(rate * exposure, (2, groups))


def prior(age, shape, base, power):
    return dist.Gamma(shape, shape / (base + age**power))


def model(age, data):
    names = "shape", "base", "power"
    hyper = {name: numpyro.sample(name, numpyro.distributions.LogNormal(0, 2)) for name in names}
    numpyro.factor("groups", jb.log_marginal(data, prior(age, **hyper)).sum())


def main():
    age, exposure, count, later = simulate()
    data = likelihoods.Poisson(count, exposure)
    sampler = MCMC(NUTS(model), num_warmup=200, num_samples=300, progress_bar=False)
    sampler.run(jax.random.key(0), jnp.asarray(age), data)
    draws = sampler.get_samples()
    rates = jax.vmap(lambda hyper: jb.posterior(data, prior(age, **hyper)).mean)(draws).mean(axis=0)
    raw, shrunk = (float(np.mean((x * exposure - later) ** 2)) for x in (count / exposure, rates))
    print(f"Squared error in the next period's counts: raw rates {raw:.2f}, posterior means {shrunk:.2f}")
    return raw, shrunk


if __name__ == "__main__":
    main()
