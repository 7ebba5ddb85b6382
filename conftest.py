import jax.numpy as jnp
import numpy as np
import pytest

import jaxbayes as jb


@pytest.fixture(scope="session", autouse=True)
def _imports_of_examples(doctest_namespace):
    """Those that docs/reference.md gives."""
    doctest_namespace.update(jnp=jnp, np=np, jb=jb, credibility=jb.credibility, dist=jb.distributions)
    doctest_namespace.update(families=jb.families, likelihoods=jb.likelihoods)
