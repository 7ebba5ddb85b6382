"""The scikit-learn transformer."""

import numbers
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.model_selection import check_cv
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data

from jaxbayes.credibility.boundary import require_choice
from jaxbayes.sklearn import levels
from jaxbayes.sklearn.inputs import checked_columns, checked_target, checked_weight
from jaxbayes.sklearn.joint import encode_jointly
from jaxbayes.sklearn.sample import Sample
from jaxbayes.sklearn.separate import encode_separately


class ShrinkageEncoder(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Replace each category by a shrunk estimate of the target's mean in it.

    `fit_transform` encodes each row from the other folds, so it differs from `fit` and then `transform`.

    Args:
        joint: fit one mixed model to all columns, so that each is adjusted for the others. Otherwise each
            column has its own Bühlmann-Straub fit, which is much quicker.
        target_type: `continuous`, `binary` or `multiclass`. `auto` takes whole numbers for classes.
        cv: the folds of `fit_transform`: their number, a splitter, or pairs of train and test indices.
        random_state: shuffles the rows, if `cv` is a number.

    Attributes:
        categories_: each column's labels in order, with None last for missing values.
        encodings_: for each output column, the encodings of its input's categories.
        unseen_: for each output column, the encoding of any other label.
        target_type_: as given or inferred.
        classes_: in order, or None for a continuous target.

    Example:
        >>> from jaxbayes.sklearn import ShrinkageEncoder
        >>> shops = [["a"], ["a"], ["b"], ["b"], ["c"], ["c"]]
        >>> encoder = ShrinkageEncoder().fit(shops, [0.5, 2.5, 4.5, 6.5, 8.5, 10.5])
        >>> encoder.transform([["a"], ["c"], ["new"]]).ravel().round(2)
        array([1.75, 9.25, 5.5 ])
    """

    def __init__(
        self, *, joint: bool = True, target_type: str = "auto", cv: Any = 5, random_state: Any = None
    ) -> None:
        self.joint = joint
        self.target_type = target_type
        self.cv = cv
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Learn the encodings from all rows. A row of weight w counts as the mean of w observations.

        `groups` is here so that scikit-learn can route it to `fit_transform`.
        """
        self._fit(X, y, sample_weight)
        return self

    def fit_transform(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Any:
        """`fit`, and encode each row by the folds that hold it out. `groups` goes to the splitter."""
        codes, y, weight = self._fit(X, y, sample_weight)
        total, count = np.zeros((len(self.unseen_), len(y))), np.zeros(len(y))
        for train, test in self._folds(X, y, groups):
            if weight[train].any():
                tables = self._learn(codes, y, weight, train)
                for output, encoded in zip(total, _encoded(tables, [x[test] for x in codes]), strict=True):
                    output[test] += encoded
                count[test] += 1
        total /= np.maximum(count, 1)
        if not count.all():  # such rows get a constant, as anything learned from them would leak
            means = [np.average(target, weights=weight) for target in self._targets(y)]
            total[:, count == 0] = np.tile(means, len(codes))[:, None]
        return total.T

    def transform(self, X: Any) -> Any:
        """Encode rows that were not in the fit."""
        check_is_fitted(self)
        columns = zip(self._columns(X, reset=False), self._levels, strict=True)
        codes = [levels.look_up(column, name, known) for (column, name), known in columns]
        return np.array(list(_encoded(self._tables, codes))).T

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The input's names, with `_class` added for a multiclass target."""
        check_is_fitted(self)
        names = super().get_feature_names_out(input_features)
        if self.target_type_ != "multiclass":
            return names
        return np.array([f"{name}_{label}" for name in names for label in self.classes_], object)

    @property
    def categories_(self) -> list[np.ndarray]:
        return [np.fromiter(known, object) for known in self._levels]

    @property
    def encodings_(self) -> list[np.ndarray]:
        return [row[: levels.UNSEEN] for table in self._tables for row in table]

    @property
    def unseen_(self) -> np.ndarray:
        return np.concatenate([table[:, levels.UNSEEN] for table in self._tables])

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_tables")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.categorical = tags.input_tags.allow_nan = tags.target_tags.required = True
        return tags

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
        """Gives the checked rows, which the encoder does not keep."""
        self.__dict__.pop("_tables", None)  # a failed fit must not leave them beside other levels
        require_choice("joint", self.joint, (True, False))
        learned = [levels.learn(*column) for column in self._columns(X, reset=True)]
        self._levels, codes = [known for known, _ in learned], [x for _, x in learned]
        self.target_type_, self.classes_, y = checked_target(y, self.target_type)
        check_consistent_length(codes[0], y)
        weight = checked_weight(sample_weight, len(y))
        self._tables = self._learn(codes, y, weight, np.arange(len(y)))
        return codes, y, weight

    def _learn(
        self, codes: list[np.ndarray], y: np.ndarray, weight: np.ndarray, rows: np.ndarray
    ) -> list[np.ndarray]:
        """For each column, a table of shape (targets, levels + 1)."""
        rows = rows[weight[rows] > 0]
        codes, sizes = [x[rows] for x in codes], [len(known) for known in self._levels]
        encode = encode_jointly if self.joint else encode_separately
        by_target = [
            encode(Sample(codes, sizes, target, weight[rows], self.classes_ is not None))
            for target in self._targets(y[rows])
        ]
        return [np.array(tables) for tables in zip(*by_target, strict=True)]

    def _targets(self, y: np.ndarray) -> Iterator[np.ndarray]:
        """The target itself, or the indicator of each class against the rest."""
        if self.target_type_ != "multiclass":
            return iter([y.astype(float)])
        return ((y == number).astype(float) for number in range(len(self.classes_)))

    def _columns(self, X: Any, reset: bool) -> list[tuple[Any, str]]:
        columns = checked_columns(X)
        validate_data(self, X, reset=reset, skip_check_array=True)
        return columns

    def _folds(self, X: Any, y: np.ndarray, groups: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        splitter = check_cv(
            self.cv, y, classifier=self.classes_ is not None, shuffle=True, random_state=self.random_state
        )
        if groups is not None and isinstance(self.cv, numbers.Integral | None):
            raise ValueError("groups need a splitter that uses them, such as cv=GroupKFold()")
        rows, is_empty = np.arange(len(y)), True
        for train, test in splitter.split(X, y, groups):
            if np.isin(rows[test], rows[train], kind="table").any():
                raise ValueError("a fold of cv trains on rows that it holds out, which would leak the target")
            yield rows[train], rows[test]
            is_empty = False
        if is_empty:
            raise ValueError("cv gave no folds; a generator gives them only once, so make it a list")


def _encoded(tables: list[np.ndarray], codes: list[np.ndarray]) -> Iterator[np.ndarray]:
    """Each output column."""
    return (row[column] for table, column in zip(tables, codes, strict=True) for row in table)
