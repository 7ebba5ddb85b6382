"""chex's checks of shapes, with errors in the user's terms."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import chex

Shape = tuple[int, ...]


@contextlib.contextmanager
def explained(message: Callable[[], str]) -> Iterator[None]:
    """Turn a failed chex assertion into a ValueError with this message."""
    try:
        yield
    except AssertionError:
        raise ValueError(message()) from None


def require_broadcastable(shapes: Iterable[Shape], message: Callable[[], str]) -> None:
    """Raise unless the shapes broadcast together."""
    distinct = set(shapes) - {()}
    if len(distinct) < 2:
        return
    lengths = {-i: n for shape in distinct for i, n in enumerate(reversed(shape), 1) if n != 1}
    common = [lengths.get(axis, 1) for axis in range(-max(map(len, distinct)), 0)]
    with explained(message):
        for shape in distinct:
            chex.assert_is_broadcastable(shape, common)
