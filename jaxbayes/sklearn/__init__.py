"""Shrinkage as a step in a scikit-learn pipeline."""

try:
    from jaxbayes.sklearn.encoder import ShrinkageEncoder
except ModuleNotFoundError as error:
    if error.name == "sklearn":
        error.add_note("jaxbayes.sklearn needs scikit-learn: pip install scikit-learn")
    raise

__all__ = ["ShrinkageEncoder"]


def __dir__() -> list[str]:
    return __all__
