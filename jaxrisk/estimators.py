"""scikit-learn estimators over `fit_linear`. They need the extra `jaxrisk[sklearn]`."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy import special

from jaxrisk.losses import Gamma, Logistic, Poisson, Softmax, Squared
from jaxrisk.parts.arrays import as_array
from jaxrisk.parts.columns import check_same, names_of, raise_for_missing
from jaxrisk.parts.extras import needs
from jaxrisk.parts.frames import from_frame
from jaxrisk.tasks.boundary.sample import read_per_row
from jaxrisk.tasks.fitting.batch import fit_batch
from jaxrisk.tasks.fitting.linear import fit_unranked

with needs("scikit-learn", "sklearn"):
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils.metaestimators import available_if
    from sklearn.utils.multiclass import type_of_target
    from sklearn.utils.validation import (
        assert_all_finite,
        check_array,
        check_is_fitted,
        column_or_1d,
        validate_data,
    )

__all__ = ["RiskClassifier", "RiskRegressor"]


class _RiskEstimator(BaseEstimator):
    def __init__(
        self,
        loss: Any = None,
        penalty: Any = None,
        *,
        fit_intercept: Any = True,
        solver: Any = None,
        tol: Any = None,
        max_steps: Any = None,
        progress: Any = False,
    ) -> None:
        self.loss = loss
        self.penalty = penalty
        self.fit_intercept = fit_intercept
        self.solver = solver
        self.tol = tol
        self.max_steps = max_steps
        self.progress = progress

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coef_")

    def set_params(self, **params: Any) -> Any:
        """As in scikit-learn. `penalty__strength`, `loss__tau` and the like replace one setting."""
        super().set_params(**{key: value for key, value in params.items() if "__" not in key})
        settings: dict = {}
        for key in (key for key in params if "__" in key):
            name, field = key.split("__", 1)
            settings.setdefault(name, {})[field] = params[key]
        for name, given in settings.items():
            part = self.get_params(deep=False).get(name)
            if unknown := sorted(given.keys() - getattr(part, "__dataclass_fields__", {}).keys()):
                raise ValueError(
                    f"Cannot set {name}__{unknown[0]}: {name} is {part!r}, which has no such setting."
                )
            setattr(self, name, dataclasses.replace(part, **given))
        return self

    def _rows(self, X: Any, *, reset: bool) -> Any:
        """`X` as numbers. Its values are not read here: a bad one shows in the pass that uses it."""
        rows = X if type(X) is np.ndarray and X.dtype.kind in "biuf" else from_frame(X, "x")
        if rows is None or rows.ndim != 2 or not rows.size:
            rows = check_array(X, accept_sparse=["csr", "csc"], ensure_all_finite=False, estimator=self)
        if reset and type(X) is np.ndarray:
            # This is all that `validate_data` would do, and its other work shows in a fit of 100,000 rows.
            self.__dict__.pop("feature_names_in_", None)
            self.n_features_in_ = rows.shape[1]
        else:
            validate_data(self, X if hasattr(X, "shape") else rows, reset=reset, skip_check_array=True)
        return rows

    def _sample(self, X: Any, y: Any, sample_weight: Any) -> tuple:
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        # A fit that fails must not leave old coefficients beside new columns or classes.
        self.__dict__.pop("coef_", None)
        x = self._rows(X, reset=True)
        if np.isscalar(sample_weight):
            sample_weight = np.full(x.shape[0], sample_weight)
        weights = read_per_row(sample_weight, "sample_weight", x.shape[0])
        if weights is not None and not weights.any():
            raise ValueError("Every sample_weight is zero, so no row is left.")
        return x, weights

    def _solve(self, solve: Any, loss: Any, x: Any, y: Any, **options: Any) -> tuple[np.ndarray, np.ndarray]:
        shared = {name: getattr(self, name) for name in ("penalty", "solver", "tol", "max_steps", "progress")}
        self.fit_ = solve(loss, x, y, intercept=self.fit_intercept, **shared, **options)
        self.n_iter_ = int(np.max(np.asarray(self.fit_.steps)))
        return np.array(self.fit_.predictor.coef), np.array(self.fit_.predictor.intercept)

    def _actions(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        x = self._rows(X, reset=False)
        check_same(self.fit_.predictor.columns, names_of(x))
        # On the host, because one product would not repay compiling for each number of rows.
        with np.errstate(invalid="ignore"):
            actions = np.asarray(x @ self.coef_.T) + self.intercept_
        if not np.isfinite(actions).all():
            raise_for_missing(x)
            assert_all_finite(x, input_name="X")
        return actions


class RiskRegressor(RegressorMixin, _RiskEstimator):
    """A linear model that minimizes the mean `loss` plus `penalty`: by default, plain least squares.

    `fit_intercept` is `fit_linear`'s `intercept`, and the other arguments are its own. Fitting sets `coef_`,
    `intercept_`, `n_iter_` and `fit_`, the whole `Fit` with its gap and status.

    >>> RiskRegressor().fit([[0], [1], [2]], [1, 3, 5]).predict([[3]]).round(6).tolist()
    [7.0]
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = self._takes_columns()
        tags.target_tags.positive_only = isinstance(self.loss, Poisson | Gamma)
        return tags

    def _takes_columns(self) -> bool:
        return self.loss is None or isinstance(self.loss, Squared)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Any:
        """Fit to `y`, which is (n,) or, under `Squared`, (n, outputs)."""
        if isinstance(self.loss, Softmax):
            raise ValueError("Softmax fits classes. Use RiskClassifier.")
        x, weights = self._sample(X, y, sample_weight)
        y = as_array(y, "y")
        if y.ndim != 1 and not self._takes_columns():
            y = column_or_1d(y, warn=True)
        loss = Squared() if self.loss is None else self.loss
        coef, intercept = self._solve(fit_unranked, loss, x, y, weights=weights)
        self.coef_, self.intercept_ = coef.reshape(*y.shape[1:], -1), intercept.reshape(y.shape[1:])[()]
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Each row's action or, under `Poisson`, `Gamma` and `Logistic`, the mean that it stands for."""
        actions = self._actions(X)
        if isinstance(self.loss, Logistic):
            return special.expit(actions)
        return np.exp(actions) if isinstance(self.loss, Poisson | Gamma) else actions


def _is_missing(label: Any) -> bool:
    """Whether `label` is None, NaN, or pandas' NA, whose comparisons have no truth value."""
    same = label == label
    return label is None or not isinstance(same, bool | np.bool_) or not same


def _classes(labels: np.ndarray, kept: Any, column: Any) -> np.ndarray:
    """The distinct `kept` labels, in order. Sorting all of them would take longer than some fits."""
    y = labels[kept]
    if y.dtype.kind in "biuf":
        low, high = y.min(), y.max()
        if low == 0 and high == 1 and (y.dtype.kind != "f" or ((y == 0) | (y == 1)).all()):
            return np.array([low, high])
    distinct = np.unique(y).tolist() if y.dtype.kind in "biuf" else set(y.tolist())
    if any(map(_is_missing, distinct)):
        row = next(row for row in np.arange(len(labels))[kept] if _is_missing(labels[row]))
        place = f"row {row}, column {column!r}" if isinstance(column, str) and column else f"row {row}"
        raise ValueError(
            f"y holds {str(labels[row]).replace('nan', 'NaN')} in {place}, but a kept row needs a label. "
            "Fill in a value, drop the row, or give it weight 0."
        )
    if len(texts := {isinstance(label, str) for label in distinct}) > 1:
        raise ValueError("y mixes text with other labels. Cast them all to one type.")
    # Booleans or numbers stay Python objects in a pandas column that has had a missing value.
    found = np.array(sorted(distinct), None if y.dtype == object and texts == {False} else y.dtype)
    assert_all_finite(found, input_name="y")
    if (kind := type_of_target(found[:, None], input_name="y")) not in ("binary", "multiclass"):
        raise ValueError(f"Unknown label type: {kind}. y must hold classes; RiskRegressor fits numbers.")
    if len(found) < 2:
        raise ValueError(f"y holds one class, {found.tolist()[0]!r}, but a classifier needs at least two.")
    return found


def _is_regression(loss: Any) -> bool:
    """Whether the loss is 0 where the action is the label."""
    if loss is None or getattr(loss, "binary", False):
        return False
    return all(loss(end, end) == 0 for end in map(jnp.float32, (-1, 1)))


def _is_probabilistic(classifier: Any) -> bool:
    return classifier.loss is None or isinstance(classifier.loss, Logistic | Softmax)


class RiskClassifier(ClassifierMixin, _RiskEstimator):
    """A linear classifier that minimizes the mean `loss` plus `penalty`, for labels of any type.

    The default loss is `Logistic` for two classes and `Softmax` for more, and there is no default penalty.
    Any loss but `Softmax` fits each of several classes against the rest. It gets the labels 0 and 1, or −1
    and +1 if, like `Squared`, it is 0 at the label, and an action above 0 predicts the latter. The
    arguments and attributes are those of `RiskRegressor`, with `classes_`.

    >>> model = RiskClassifier().fit([[0], [1], [2], [3]], ["no", "yes", "no", "yes"])
    >>> model.predict([[0], [3]]).tolist(), model.predict_proba([[1.5]]).round(6).tolist()
    (['no', 'yes'], [[0.5, 0.5]])
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Any:
        """Fit to the labels `y`. A class whose rows all have weight 0 is left out of `classes_`."""
        if isinstance(self.loss, Poisson | Gamma):
            raise ValueError(f"{type(self.loss).__name__} fits amounts, not classes. Use RiskRegressor.")
        x, weights = self._sample(X, y, sample_weight)
        y, column = np.asarray(y), getattr(y, "name", None)
        y = y if y.ndim == 1 else column_or_1d(y, warn=True)
        if len(y) != x.shape[0]:
            raise ValueError(f"X has {x.shape[0]} rows, but y has {len(y)}.")
        kept = slice(None) if weights is None else np.asarray(weights) != 0
        self.classes_ = classes = _classes(y, kept, column)
        count, codes = len(classes), np.zeros(len(y), np.int32)
        codes[kept] = y[kept] == classes[1] if count == 2 else np.searchsorted(classes, y[kept])
        if isinstance(self.loss, Softmax) or (self.loss is None and count > 2):
            loss: Any = (Softmax() if self.loss is None else self.loss).with_classes(count)
            coef, intercept = self._solve(fit_unranked, loss, x, codes, weights=weights)
            if count == 2:
                coef, intercept = coef[1] - coef[0], intercept[1] - intercept[0]
        elif count == 2:
            loss = Logistic() if self.loss is None else self.loss
            coef, intercept = self._solve(fit_unranked, loss, x, self._coded(codes), weights=weights)
        else:
            rest = self._coded(codes == np.arange(count)[:, None])
            coef, intercept = self._solve(fit_batch, self.loss, x, rest, weights=weights, y_axis=0)
        self.coef_, self.intercept_ = np.atleast_2d(coef), np.atleast_1d(intercept)
        return self

    def _coded(self, labels: np.ndarray) -> np.ndarray:
        # The threshold of 0 must lie midway between the targets of a regression.
        return 2.0 * labels - 1 if _is_regression(self.loss) else labels

    def decision_function(self, X: Any) -> np.ndarray:
        """Each class's score, (n, classes), or for two classes the margin of the second, (n,)."""
        actions = self._actions(X)
        return actions[:, 0] if len(self.classes_) == 2 else actions

    def predict(self, X: Any) -> np.ndarray:
        """The class with the highest score."""
        scores = self.decision_function(X)
        return self.classes_[(scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(axis=1)]

    @available_if(_is_probabilistic)
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of `predict_proba`, which stays finite where that underflows."""
        scores = self.decision_function(X)
        if scores.ndim == 1:
            return special.log_expit(np.column_stack([-scores, scores]))
        return special.log_softmax(
            special.log_expit(scores) if isinstance(self.loss, Logistic) else scores, axis=1
        )

    @available_if(_is_probabilistic)
    def predict_proba(self, X: Any) -> np.ndarray:
        """Each class's probability, (n, classes), under `Logistic` or `Softmax`."""
        return np.exp(self.predict_log_proba(X))
