"""What a result says about itself."""

import enum
import inspect
import traceback
import warnings
from pathlib import Path

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.devices import mesh_of
from jaxbayes.core.records import is_traced


class Status(enum.IntFlag):
    """Bits of the int32 `status` of a fit or a row. Several can be set; their values are fixed.

    Example:
        >>> post = jb.posterior(likelihoods.Normal([1, np.nan, 2], se=[1, 1, 0]), dist.Normal())
        >>> [jb.Status(flags).words for flags in post.status.tolist()]
        ['ok', 'no_data', 'exact']
    """

    OK = 0
    BOUNDARY = 1
    """No heterogeneity: the prior is a point mass. This is a result, not a failure."""
    NO_DATA = 2
    """The row carries no information, so its posterior is the prior."""
    EXACT = 4
    """The row has no noise. It is returned as it is, and informs a fit as a small noise does."""
    UNIDENTIFIED = 8
    """The data cannot determine the prior's dispersion."""
    INVALID = 16
    """An input is impossible, and the result is NaN. Outside a trace this raises instead."""
    NOT_CONVERGED = 32
    """The optimiser stopped short of a maximum."""
    INACCURATE = 64
    """Quadrature missed its tolerance, or rounding limits a fit of vectors."""
    NO_MOMENT = 128
    """The mean or the variance is infinite or undefined."""
    LEFT_OUT = 256
    """The row has a posterior, but would make the likelihood unbounded, so fits skip it."""
    OUTSIDE = 512
    """A new row is far outside those that the prior was learned from."""

    @property
    def words(self) -> str:
        """The flags in lower case, such as `boundary|no_data`, or `ok`."""
        return "|".join(str(flag.name).lower() for flag in self) or "ok"


class NumericalWarning(RuntimeWarning):
    """A fit did not converge, or quadrature missed its tolerance.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings(action="error", category=jb.NumericalWarning):  # so that it raises
        ...     post = jb.posterior(likelihoods.Poisson(3), dist.Gamma(1, 1))
        >>> print(post.mean)
        2.0
    """


def flag(condition: jax.Array | bool, status: Status) -> jax.Array:
    """The bits of `status` where the condition holds, and zero elsewhere."""
    return xp.where(condition, np.int32(status), np.int32(0))


def warn_if_unreliable(status: jax.Array) -> None:
    """Warn about a concrete status that users should not overlook."""
    if is_traced(status):
        return
    flags = status if mesh_of(status) else np.asarray(status)  # sharded rows stay where they are
    with jax.core.eval_context():
        seen = [bit for bit in (Status.NOT_CONVERGED, Status.INACCURATE) if (flags & int(bit)).any()]
    if trouble := Status(sum(seen)):
        message = f"the result is unreliable ({trouble.words}); see its status"
        warnings.warn(message, NumericalWarning, stacklevel=_frames_in_package())


def _frames_in_package() -> int:
    package = str(Path(__file__).parents[1])
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    return next(i for i, frame in enumerate(frames) if not frame.f_code.co_filename.startswith(package))
