"""Laws that are an affine image of independent normal or uniform coordinates."""

import abc
import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxrisk.parts.arrays import narrowable
from jaxrisk.parts.laws.base import Extent, Law, floats, read_parameter, unless_invalid
from jaxrisk.parts.laws.quadrature import normal_rule, product_rule, uniform_rule
from jaxrisk.parts.matrices import add_diagonal, cholesky, epsilon, equilibrated
from jaxrisk.parts.precision import matmul
from jaxrisk.parts.settings import is_known

# An eigenvalue of a correlation matrix below this many ε √d is rounding.
_DEFINITE = 2
# Correlations that were computed in float32 are symmetric this nearly.
_SYMMETRY = 1e-5


class Continuous(Law):
    """A law with a density, which is symmetric about its `center`."""

    axis_rule: ClassVar[Callable]

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]:
        """Of one point."""

    @abc.abstractmethod
    def standard(self, uniforms: Array) -> Array:
        """The quantile function of one standard coordinate."""

    @abc.abstractmethod
    def placed(self, standard: Array) -> Array:
        """The point that has these standard coordinates."""

    @abc.abstractmethod
    def valid(self) -> Array:
        """Whether the parameters are in range. The constructor cannot tell when they are traced."""

    @abc.abstractmethod
    def span(self) -> tuple[Any, Any]:
        """Two points that are as far apart as typical ones, from parameters on the host."""

    @property
    def extent(self) -> Extent:
        size = math.prod(self.shape)
        return Extent(axes=size, inputs=size, entries=size)

    def shapes(self) -> Any:
        return jax.ShapeDtypeStruct(self.shape, jnp.result_type(float))

    def quantile(self, level: Any) -> Array:
        """Of a law on the line. At the level ½ it is the mean of any of these laws."""
        return unless_invalid(self.valid(), self.placed(self.standard(jnp.full(self.shape, floats(level)))))

    def _weighted(self, standard: Array, weights: Array) -> tuple[Array, Array]:
        points = jax.vmap(lambda one: self.placed(one.reshape(self.shape)))(standard)
        return points, unless_invalid(self.valid(), weights)

    def draws(self, key: Any, uniforms: Array) -> tuple[Any, Array]:
        return self._weighted(self.standard(uniforms), jnp.ones(len(uniforms)))

    def rule(self, order: int, variant: Any, axis: int = 0) -> tuple[Any, Array]:
        axes = range(axis, axis + self.extent.axes)
        return self._weighted(*product_rule(type(self).axis_rule, order, axes, variant))

    def narrowed(self) -> Law:
        if not jax.enable_x64.value and all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(self)):
            narrowable(np.stack(np.broadcast_arrays(*self.span())), "the law's points", as_float=True)
        return self


def _shared_shape(**parameters: Any) -> tuple[int, ...]:
    shapes = {value.shape for value in parameters.values()} - {()}
    if len(shapes) > 1 or any(0 in shape for shape in shapes):
        given = " and ".join(f"{name} has shape {value.shape}" for name, value in parameters.items())
        raise ValueError(f"Each parameter must be one number, or one for each coordinate, but {given}.")
    return shapes.pop() if shapes else ()


def _require(accepts: Callable, expected: str, **parameters: Any) -> None:
    if is_known(parameters) and not np.all(accepts(*map(np.asarray, parameters.values()))):
        given = " and ".join(f"{name} is {value}" for name, value in parameters.items())
        raise ValueError(f"{expected}, but {given}.")


def _is_interval(low: Any, high: Any) -> Any:
    return (-np.inf < low) & (low < high) & (high < np.inf)


class Uniform(Continuous):
    """Uniform between `low` and `high`. Vectors give a box.

    >>> float(Uniform(0.0, 1.0).log_prob(2.0))
    -inf
    """

    axis_rule: ClassVar[Callable] = staticmethod(uniform_rule)
    low: Any
    high: Any

    def __init__(self, low: Any, high: Any) -> None:
        self.low, self.high = read_parameter(low, "low"), read_parameter(high, "high")
        _shared_shape(low=self.low, high=self.high)
        _require(_is_interval, "low must be below high, and both finite", low=self.low, high=self.high)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.low.shape or self.high.shape

    def standard(self, uniforms: Array) -> Array:
        return uniforms

    def placed(self, standard: Array) -> Array:
        low, high = floats(self.low), floats(self.high)
        # Rounding must put no point outside.
        point = low + (high - low) * standard
        return jnp.where(point > high, high, point)

    def valid(self) -> Array:
        return _is_interval(floats(self.low), floats(self.high)).all()

    def span(self) -> tuple[Any, Any]:
        return self.low, self.high

    def log_density(self, point: Any) -> Array:
        low, high, point = floats(self.low), floats(self.high), floats(point)
        inside = jax.scipy.stats.uniform.logpdf(point - low, 0, high - low).sum()
        return unless_invalid(self.valid() & ~jnp.isnan(point).any(), inside)


class Gaussian(Continuous):
    """What `Normal` and `MultivariateNormal` share."""

    axis_rule: ClassVar[Callable] = staticmethod(normal_rule)
    mean: Any

    def standard(self, uniforms: Array) -> Array:
        # Half the time of `ndtri`. A uniform is the middle of a cell, so doubling it is exact.
        return math.sqrt(2) * lax.erf_inv(2 * uniforms - 1)


def _is_scale(sd: Any) -> Any:
    return (sd > 0) & (sd < np.inf)


class Normal(Gaussian):
    """Normal with this `mean` and standard deviation. Vectors give independent coordinates.

    >>> round(float(Normal(0.0, 1.0).log_prob(0.0)), 4)
    -0.9189
    """

    sd: Any

    def __init__(self, mean: Any, sd: Any) -> None:
        self.mean, self.sd = read_parameter(mean, "mean"), read_parameter(sd, "sd")
        _shared_shape(mean=self.mean, sd=self.sd)
        _require(np.isfinite, "mean must be finite", mean=self.mean)
        _require(_is_scale, "The standard deviation sd must be positive and finite", sd=self.sd)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.mean.shape or self.sd.shape

    def placed(self, standard: Array) -> Array:
        return floats(self.mean) + floats(self.sd) * standard

    def valid(self) -> Array:
        return jnp.isfinite(floats(self.mean)).all() & _is_scale(floats(self.sd)).all()

    def span(self) -> tuple[Any, Any]:
        return self.mean - self.sd, self.mean + self.sd

    def log_density(self, point: Any) -> Array:
        # Standardized first, because the variance leaves the range of floats long before sd does.
        sd = floats(self.sd)
        logs = jax.scipy.stats.norm.logpdf((floats(point) - floats(self.mean)) / sd) - jnp.log(sd)
        return unless_invalid(self.valid(), logs.sum())


def is_definite(cov: Array, noise: Any = 0.0) -> Array:
    """Whether `cov` is positive definite, in any units, beyond rounding and this relative `noise`."""
    scaled, _ = equilibrated(lax.stop_gradient(cov))
    margin = _DEFINITE * epsilon(cov) * math.sqrt(len(cov)) + noise
    return jnp.isfinite(cholesky(add_diagonal(scaled, -margin))).all()


def _check_covariance(cov: np.ndarray) -> None:
    rounding = np.finfo(np.float64 if cov.itemsize == 8 else np.float32).eps
    cov = cov.astype(np.float64)
    if not np.isfinite(cov).all():
        raise ValueError("The covariance cov must be finite, but holds NaN or an infinity.")
    fault = "The covariance cov must be symmetric and positive definite, but"
    if (flat := np.diagonal(cov) <= 0).any():
        raise ValueError(f"{fault} coordinate {flat.argmax()} has variance {np.diagonal(cov)[flat][0]}.")
    sds = np.sqrt(np.diagonal(cov))
    scaled = cov / sds[:, None] / sds
    if np.abs(scaled - scaled.T).max() > _SYMMETRY:
        raise ValueError(f"{fault} it is not symmetric.")
    if (least := np.linalg.eigvalsh(scaled)[0]) <= _DEFINITE * rounding * math.sqrt(len(cov)):
        raise ValueError(f"{fault} its correlation matrix has the eigenvalue {least:.3g}.")


class MultivariateNormal(Gaussian):
    """Normal with a `mean` of shape (d,) and a positive definite covariance of shape (d, d).

    >>> round(float(MultivariateNormal([0, 0], [[1e8, 0], [0, 1e-6]]).log_prob([0, 0])), 5)
    -4.14046
    """

    cov: Any

    def __init__(self, mean: Any, cov: Any) -> None:
        self.mean, self.cov = read_parameter(mean, "mean"), read_parameter(cov, "cov")
        if self.mean.ndim != 1 or not self.mean.size or self.cov.shape != 2 * self.mean.shape:
            raise ValueError(
                f"mean must have shape (d,) and cov (d, d), not {self.mean.shape} and {self.cov.shape}."
            )
        _require(np.isfinite, "mean must be finite", mean=self.mean)
        if is_known(self.cov):
            _check_covariance(np.asarray(self.cov))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.mean.shape

    def factor(self) -> Array:
        """The lower triangular L with L Lᵀ = cov."""
        return jnp.linalg.cholesky(floats(self.cov))

    def placed(self, standard: Array) -> Array:
        return floats(self.mean) + matmul(self.factor(), standard)

    def valid(self) -> Array:
        cov = floats(self.cov)
        scaled, _ = equilibrated(cov)
        symmetric = (jnp.abs(scaled - scaled.T) <= _SYMMETRY).all()
        return jnp.isfinite(floats(self.mean)).all() & symmetric & is_definite(cov)

    def span(self) -> tuple[Any, Any]:
        sd = np.sqrt(np.diagonal(self.cov))
        return self.mean - sd, self.mean + sd

    def raise_at(self, point: Any) -> None:
        raise ValueError(
            f"The covariance cov is not positive definite in {jnp.result_type(float)}. If it only is in "
            "float64, turn on JAX's 64-bit mode (jax_enable_x64)."
        )

    def log_density(self, point: Any) -> Array:
        point = floats(point)
        far = jnp.isinf(point).any() & ~jnp.isnan(point).any()
        mean = floats(self.mean)
        log = jax.scipy.stats.multivariate_normal.logpdf(jnp.where(far, mean, point), mean, floats(self.cov))
        return unless_invalid(self.valid(), jnp.where(far, -jnp.inf, log))
