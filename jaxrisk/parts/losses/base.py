"""What a loss can declare about itself."""

import abc
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxrisk.parts.precision import float_dtype
from jaxrisk.parts.readable import Readable
from jaxrisk.parts.special import times


def as_scalar(value: Array, role: str, loss: Any) -> Array:
    """Drop a trailing axis of length 1; refuse any other shape."""
    if value.shape not in ((), (1,)):
        raise ValueError(
            f"{type(loss).__name__} takes one number as a row's {role}, but got shape {value.shape}. "
            "A loss scores one row; jxr.row_losses and jax.vmap score many."
        )
    return value.reshape(())


class Loss(Readable):
    """A loss that declares its labels and its range. Subclasses write `value`."""

    labels: ClassVar[str] = "finite numbers"
    """The label domain in words, for error messages. `accepts` tests it."""
    range: ClassVar[Any] = (0.0, math.inf)
    """Bounds on the loss's values."""
    indicator: ClassVar[bool] = False
    """Whether every value is 0 or 1, so that intervals for its risk can be exact."""
    binary: ClassVar[bool] = False
    """Whether, for a scalar action, the label −1 means class 0. The methods below then see 0."""
    keeps_nan: ClassVar[bool] = False
    """Whether `value` is NaN for any action that holds one, so that no pass need look for it."""
    labelled: ClassVar[bool] = True
    """False for a loss that is called with `y=None`."""

    @property
    def stepwise(self) -> bool:
        """Whether the loss is flat between jumps. No fit can follow it, and quadrature misses its jumps."""
        return self.indicator

    @abc.abstractmethod
    def value(self, action: Array, label: Any) -> Array:
        """The loss of one row, whose shapes `align` has settled and whose label `accepts` has passed."""

    def accepts(self, action: Array, label: Any) -> Any:
        """Whether `label` is in the domain. Only the shape and type of `action` may matter."""
        return jnp.isfinite(label).all()

    def settings_valid(self) -> Any:
        """Whether the loss's own numbers are valid. The constructor cannot tell when they are traced."""
        return True

    def align(self, action: Array, label: Any) -> tuple[Array, Any]:
        """Check shapes and settle types. By default both are single floats, of the action's type."""
        dtype = float_dtype(action)
        return as_scalar(action, "action", self).astype(dtype), as_scalar(label, "label", self).astype(dtype)

    def bayes_action(self, labels: Array, weights: Array) -> Array | None:
        """The constant action of least risk for `labels` with `weights` that sum to 1, if declared."""
        return None

    def read(self, action: Any, label: Any) -> tuple[Array, Any]:
        """One row as `value` takes it."""
        if self.labelled == (label is None):
            needs = "needs labels, but y is None" if self.labelled else "takes no labels: pass y=None"
            raise ValueError(f"{type(self).__name__} {needs}.")
        action, label = self.align(jnp.asarray(action), None if label is None else jnp.asarray(label))
        if self.binary and action.ndim == 0:
            label = jnp.where(label == -1, 0, label)
        return action, label

    def __call__(self, action: Any, label: Any) -> Array:
        """The loss of one row; NaN if the action is NaN or the label is outside the domain."""
        action, label = self.read(action, label)
        valid = self.accepts(action, label) & self.settings_valid() & ~jnp.isnan(action).any()
        value = self.value(action, label)
        return jnp.where(valid, value, value * jnp.where(valid, 1, jnp.nan) + jnp.nan)


class ConvexLoss(Loss):
    """A loss that is convex in the action and declares its conjugate, so that its fits have a gap.

    Write `value`, `conjugate` and, unless every slope occurs, `slopes`. The loss must have two
    derivatives in the action; `PiecewiseLoss` is for kinks. If it can fall below 0, set `range` too:
    gaps rely on its lower end.
    """

    curvature: ClassVar[Any] = None
    """An upper bound on the second derivative, if there is one. `QuadraticBound` needs it."""
    curvature_growth: ClassVar[float | None] = None
    """For a scalar action, a bound on |third derivative| / second derivative. It makes the gap cheaper."""
    shift_invariant: ClassVar[bool] = False
    """Whether adding one number to every entry of a vector action leaves the loss as it is."""
    quadratic: ClassVar[bool] = False
    """Whether the Hessian in the action is always `curvature` times the identity."""
    information: ClassVar[float | None] = None
    """For a likelihood with a dispersion to estimate, the curvature's expected value, which is constant."""

    def __init_subclass__(cls, **options: Any) -> None:
        """What a parent declares about the curvature of its `value` does not hold for another."""
        super().__init_subclass__(**options)
        for name in ("curvature_growth", "curvatures"):
            if "value" in vars(cls) and name not in vars(cls):
                setattr(cls, name, vars(ConvexLoss)[name])

    @abc.abstractmethod
    def conjugate(self, slope: Array, label: Array) -> Array:
        """sup over actions a of slope·a − value(a, label), for a slope within `slopes(label)`."""

    def slopes(self, label: Array, like: Array) -> tuple[Any, Any]:
        """The infimum and supremum of the derivative in the action, for actions shaped as `like`."""
        return -math.inf, math.inf

    def action_shape(self, labels: Any) -> tuple[int, ...]:
        """The shape of the action that a linear fit to all these `labels` gives."""
        return ()

    def fenchel_gap(self, action: Array, label: Array, slope: Array) -> Array:
        """value + conjugate − slope·action: never negative, and 0 if `slope` is the derivative."""
        return self.value(action, label) + self.conjugate(slope, label) - times(slope, action).sum()

    def curvatures(self, action: Array, label: Array) -> Array:
        """The diagonal of the Hessian in the action."""
        hessian = jax.jacfwd(jax.grad(self.value))(action, label)
        return jnp.diagonal(hessian) if action.ndim else hessian

    def coupling(self, action: Array, label: Array) -> Array:
        """For a vector action, a vector c such that the Hessian is near −c cᵀ off its diagonal."""
        return jnp.zeros_like(action)


class PiecewiseLoss(ConvexLoss):
    """max over u in `slopes` of u (a − kink) − softness u²/2: linear or quadratic pieces.

    Write `slopes`, and `kink` unless it is the label. `value` and `conjugate` follow.
    """

    softness: ClassVar[float] = 0.0
    """1 / (the curvature of the quadratic piece), or 0 for a sharp kink."""

    @property
    def curvature(self) -> float | None:  # type: ignore[override]
        """The curvature of the quadratic piece."""
        return 1 / self.softness if self.softness else None

    def kink(self, label: Array) -> Array:
        """The action at which the loss is 0 and changes direction."""
        return label

    def value(self, action: Array, label: Array) -> Array:
        """The loss of one row. At a sharp kink its derivative is the slope nearest 0."""
        excess = action - self.kink(label)
        lower, upper = (jnp.asarray(bound, action.dtype) for bound in self.slopes(label, action))
        linear = jnp.where(excess > 0, upper, lower)
        if not self.softness:
            return times(jnp.where(excess == 0, 0, linear), excess)
        curved = (jnp.abs(excess) <= jnp.abs(linear) * self.softness) & ((linear != 0) | (excess != 0))
        # Select before multiplying: the piece that is not taken may be infinite.
        inner, linear = jnp.where(curved, excess, 0), jnp.where(curved, 0, linear)
        return inner * (inner / (2 * self.softness)) + times(linear, excess - self.softness * linear / 2)

    def conjugate(self, slope: Array, label: Array) -> Array:
        """slope × kink + softness × slope²/2."""
        return (slope * (self.kink(label) + self.softness * slope / 2)).sum()

    def fenchel_gap(self, action: Array, label: Array, slope: Array) -> Array:
        """As for any convex loss, measured from the kink so that large labels do not cancel."""
        support = times(slope, action - self.kink(label) - self.softness * slope / 2)
        return self.value(action, label) - support.sum()


def is_stepwise(loss: Any) -> bool:
    """Whether the loss declares that it jumps."""
    return isinstance(loss, Loss) and loss.stepwise


def is_sharp(loss: Any) -> bool:
    """Whether the loss declares a kink."""
    return isinstance(loss, PiecewiseLoss) and not loss.softness
