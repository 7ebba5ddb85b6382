"""Reading a document that may be damaged: each field is checked as it is taken."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxbayes.core.status import Status


class Fields(NamedTuple):
    """A value in a document, and where it lies."""

    value: Any
    place: str = ""

    def field(self, name: str) -> Fields:
        """A field of this object, which must be there even if it is null."""
        place = f"{self.place}.{name}".lstrip(".")
        if name not in self.of_type(dict):
            raise ValueError(f"{place} is missing")
        return Fields(self.value[name], place)

    def optional(self, name: str) -> Fields | None:
        """A field, or None if it is null."""
        field = self.field(name)
        return None if field.value is None else field

    def if_present(self, name: str) -> Fields | None:
        """A field that may be null, or absent from a file that an earlier version wrote."""
        return self.optional(name) if name in self.of_type(dict) else None

    def entries(self) -> list[Fields]:
        """The entries of this list."""
        return [Fields(entry, f"{self.place}[{i}]") for i, entry in enumerate(self.of_type(list))]

    def of_type(self, kind: type) -> Any:
        """The value itself."""
        if type(self.value) is not kind:
            raise self.complain(f"of type {kind.__name__}")
        return self.value

    def one_of(self, choices: Iterable[str]) -> str:
        """A name."""
        if self.of_type(str) not in choices:
            raise self.complain(f"one of {', '.join(choices)}")
        return self.value

    def labels(self) -> list[str]:
        """A list of distinct strings."""
        labels = [entry.of_type(str) for entry in self.entries()]
        if not labels or len(set(labels)) < len(labels):
            raise self.complain("a list of distinct labels")
        return labels

    def numbers(
        self, shape: tuple[int, ...] | None = None, least: float = -np.inf, most: float = np.inf
    ) -> Any:
        """Finite numbers, in an array of this shape if one is given."""
        cells = np.array(self.value, object)
        if not cells.size or any(type(cell) not in (int, float) for cell in cells.flat):
            raise self.complain("numbers, in rows of equal length")
        array = cells.astype(float)
        if shape not in (None, array.shape):
            raise self.complain(f"of shape {shape}")
        if not np.all(np.isfinite(array) & (array >= least)):
            raise self.complain("finite" if least == -np.inf else f"finite and at least {least:g}")
        if np.any(array > most):
            raise self.complain(f"at most {most:g}")
        return array[()]

    def covariances(self, shape: tuple[int, ...], slack: float, error: float = 0) -> Any:
        """Matrices that are symmetric and positive semidefinite, whatever the units of each component.

        Rounding may have moved a correlation by `slack`, and any entry by `error`.
        """
        matrices = self.numbers(shape)
        variances = matrices.diagonal(0, -2, -1)
        if np.any(variances < -error):
            raise self.complain("free of negative variances")
        margin = np.sqrt(slack * abs(variances) + error + np.finfo(float).tiny)
        with np.errstate(over="ignore", invalid="ignore"):
            scaled = matrices / margin[..., None] / margin[..., None, :]
            if not np.all(abs(scaled - scaled.mT) <= 1) or np.any(np.linalg.eigvalsh(scaled) < -1):
                raise self.complain("symmetric and positive semidefinite")
        return matrices

    def status(self) -> Any:
        """Flags, from their words."""
        names = {flag.words: flag.value for flag in Status} | {"ok": 0}
        words = {self._replace(value=word).one_of(names) for word in self.of_type(str).split("|")}
        return np.int32(sum(names[word] for word in words))

    def complain(self, requirement: str) -> ValueError:
        """An error about this value."""
        return ValueError(f"{self.place or 'the document'} must be {requirement}")


def plain(array: Any) -> Any:
    """An array as nested lists, or None."""
    return None if array is None else np.asarray(array, float).tolist()


def header(fit: Any) -> dict[str, Any]:
    """What the document of every fit starts with."""
    if np.ndim(fit.status):
        raise ValueError("a batch of fits cannot be saved as one; take each from it with jax.tree.map")
    status = Status(int(fit.status))
    if status & (Status.INVALID | Status.NO_DATA):
        raise ValueError(f"a fit whose status is {status.words} has nothing to save")
    return {"method": fit.method, "status": status.words}
