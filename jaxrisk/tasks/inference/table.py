"""`coefficient_table`."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.scipy import special
from jaxtyping import Array

from jaxrisk.parts.control import compiled_light
from jaxrisk.parts.precision import has_float64, widened
from jaxrisk.parts.predictors import Linear, with_columns
from jaxrisk.parts.readable import Readable, is_readable
from jaxrisk.parts.settings import setting
from jaxrisk.tasks.fitting.result import Fit
from jaxrisk.tasks.inference.variance import standard_errors

_FORMATS = {
    "estimate": ".6g",
    "standard_error": ".4g",
    "z": ".2f",
    "p_value": ".3g",
    "lower": ".6g",
    "upper": ".6g",
}
_MOST_LINES = 60


class CoefficientTable(Readable):
    """One row for each parameter, ordered as in `covariance`. It prints as a table."""

    estimate: Any
    standard_error: Any
    z: Any
    """estimate / standard_error."""
    p_value: Any
    """Two-sided, from the normal law, for the hypothesis that the parameter is 0."""
    lower: Any
    upper: Any
    alpha: Any
    """Each interval from `lower` to `upper` misses with about this probability."""
    names: tuple = eqx.field(static=True)
    kind: str = eqx.field(static=True)

    def to_dict(self) -> dict:
        """The columns, as the constructors of pandas, Polars and Arrow take them."""
        return {"name": list(self.names)} | {name: np.array(getattr(self, name)) for name in _FORMATS}

    def __repr__(self) -> str:
        if not is_readable(self.estimate) or self.estimate.shape != (len(self.names),):
            return super().__repr__()
        shown = {name: values[:_MOST_LINES] for name, values in self.to_dict().items()}
        columns = [_aligned(["", *shown["name"]], str.ljust)] + [
            _aligned([name, *(format(value, spec) for value in shown[name])], str.rjust)
            for name, spec in _FORMATS.items()
        ]
        title = f"{100 * (1 - float(self.alpha)):.6g}% normal intervals, from {self.kind} standard errors"
        rest = len(self.names) - _MOST_LINES
        lines = [title, *map("  ".join, zip(*columns, strict=True))]
        return "\n".join(lines + [f"... and {rest:,} more, which to_dict() gives"] * (rest > 0))


def _aligned(cells: list, justify: Any) -> list:
    width = max(map(len, cells))
    return [justify(cell, width) for cell in cells]


@compiled_light
def _wald(predictor: Linear, errors: Linear, alpha: Any, intercept: bool) -> tuple:
    def flat(linear: Linear) -> Array:
        parts = [linear.intercept[..., None]] * intercept + [linear.coef]
        return jnp.concatenate(parts, axis=-1).reshape(-1).astype(errors.coef.dtype)

    estimate, error = flat(predictor), flat(errors)
    # A constant column has the coefficient 0 with no error.
    z = estimate / jnp.where((estimate == 0) & (error == 0), 1, error)
    margin = -special.ndtri(alpha.astype(z.dtype) / 2) * error
    return estimate, error, z, 2 * special.ndtr(-jnp.abs(z)), estimate - margin, estimate + margin


def coefficient_table(
    fit: Fit, loss: Any, x: Any, y: Any, *, alpha: Any = 0.05, kind: str = "sandwich", **options: Any
) -> CoefficientTable:
    """Each parameter with its standard error and the interval estimate ± Φ⁻¹(1 − alpha/2) × error.

    The intervals are asymptotic, hold one at a time, and leave out a penalty's bias. `kind` and the
    `options` are those of `covariance`. Rows are named by the columns of a data frame, or else x0, x1, ...

    >>> import jaxrisk as jxr
    >>> sample = jxr.losses.Squared(), np.zeros((4, 0)), [1, 1, 3, 3]
    >>> coefficient_table(jxr.fit_linear(*sample), *sample)
    95% normal intervals, from sandwich standard errors
               estimate  standard_error     z   p_value    lower    upper
    intercept         2             0.5  4.00  6.33e-05  1.02002  2.97998
    """
    alpha = setting(alpha, "alpha", lambda a: (a > 0) & (a < 1), "a number between 0 and 1")
    errors = standard_errors(fit, loss, x, y, kind=kind, **options)
    predictor, intercept = fit.predictor, bool(options.get("intercept", True))
    columns = errors.columns or predictor.columns or [f"x{j}" for j in range(predictor.coef.shape[-1])]
    names = ["intercept"] * intercept + [str(column) for column in columns]
    if predictor.coef.ndim == 2:
        names = [f"{name}[{output}]" for output in range(len(predictor.coef)) for name in names]
    values = widened(has_float64(errors), _wald, *with_columns((predictor, errors), None), alpha, intercept)
    return CoefficientTable(*values, alpha, tuple(names), kind)  # type: ignore[call-arg]
