"""The methods behind an interval. Each reads the rows only through the means of a few per-row terms."""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.special import ndtri
from jaxtyping import Array

from jaxrisk.parts.readable import Lean
from jaxrisk.tasks.guarantees.betting import betting_end, betting_terms
from jaxrisk.tasks.guarantees.binomial import binomial_end


def rounding(count: Array) -> Array:
    """The relative error allowed for in a mean of `count` terms of one sign. Errors reached 60% of it."""
    return (2 + jnp.log2(count)) * jnp.finfo(count.dtype).eps


def _root(value: Array) -> Array:
    """√value, with the derivative 0 at 0. Rounding can take the variance of equal values below that."""
    return jnp.where(value <= 0, 0, jnp.sqrt(jnp.where(value <= 0, 1, value)))


class Checked(Lean):
    """Per-row terms of values that must lie between `low` and `high`. The one term here is the value."""

    low: Any
    high: Any

    def __call__(self, values: Array, share: Any) -> tuple[Array, ...]:
        """`share` × the terms of each row: −∞ for a value that is not allowed, and NaN for NaN."""
        own = jax.tree.map(lambda a: jnp.asarray(a, values.dtype), self)
        return tuple(jnp.where(own.refuses(values), -jnp.inf, share * term) for term in own.terms(values))

    def refuses(self, values: Any) -> Any:
        """Where `values`, NaN aside, are not allowed. They may be NumPy's."""
        return (values < self.low.astype(values.dtype)) | (values > self.high.astype(values.dtype))

    def terms(self, values: Array) -> tuple[Array, ...]:
        """What is averaged over the rows."""
        return (values,)


class Method(Checked):
    """A way to bound a mean, from the means of its terms."""

    bounded: ClassVar[bool] = False
    """Whether `low` and `high` must be finite."""
    splits: ClassVar[bool] = True
    """Whether two sides share α. If not, one margin serves both."""

    def plain(self) -> Checked:
        """The same check, with the value as the only term."""
        return Checked(self.low, self.high)

    @abc.abstractmethod
    def end(self, means: tuple, count: Array, level: Array, sign: Array) -> Array:
        """The lower (`sign` −1) or upper (+1) bound that fails with probability at most `level`.

        All arrays have one shape, and the method's own numbers have their type. Rounding moves it outward.
        """


class Binomial(Method):
    """Clopper and Pearson's exact interval, for values that are 0 or 1."""

    certain: bool = eqx.field(static=True, default=False)
    """Whether no value can be refused, so that the check may be skipped."""

    def refuses(self, values: Any) -> Any:
        return super().refuses(values) | is_fraction(values)

    def plain(self) -> Checked:
        return self

    def end(self, means: tuple, count: Array, level: Array, sign: Array) -> Array:
        return binomial_end(jnp.minimum(whole(means[0], count, sign), count), count, level, sign)


def is_fraction(values: Any) -> Any:
    """Where `values` are none of 0, 1 and NaN."""
    return (abs(values - 1) > 0) & (abs(values) > 0)


def whole(mean: Array, count: Array, sign: Any) -> Array:
    """How many of `count` zeros and ones with this `mean` are 1; moved along `sign` if too many to tell."""
    ones = mean * count
    exact = ones * jnp.finfo(ones.dtype).eps < 1 / 8
    return jnp.round(jnp.where(exact, ones, ones * (1 + sign * rounding(count))))


class _Rescaled(Method):
    """A method for values in [0, 1], to which the support is mapped."""

    bounded: ClassVar[bool] = True

    def unit(self, values: Array) -> Array:
        """`values`, mapped to [0, 1]."""
        # XLA may multiply by the reciprocal, which can take the largest value past 1.
        unit = (values - self.low) / jnp.where(self.high > self.low, self.high - self.low, 1)
        return jnp.where(unit > 1, 1, unit)

    def terms(self, values: Array) -> tuple[Array, ...]:
        return (self.unit(values),)

    @abc.abstractmethod
    def unit_end(self, means: tuple, count: Array, level: Array, sign: Array) -> Array:
        """`end`, before it is mapped back."""

    def end(self, means: tuple, count: Array, level: Array, sign: Array) -> Array:
        above = (self.high - self.low) * jnp.clip(self.unit_end(means, count, level, sign), 0, 1)
        return self.low + above + sign * jnp.finfo(count.dtype).eps * (3 * above + jnp.abs(self.low))


class Betting(_Rescaled):
    """A mixture of constant bets."""

    def terms(self, values: Array) -> tuple[Array, ...]:
        return betting_terms(self.unit(values))

    def unit_end(self, means: tuple, count: Array, level: Array, sign: Array) -> Array:
        return betting_end(means, count, level, sign, rounding(count))


def _moved(mean: Array, size: Array, margin: Array, count: Array, sign: Array) -> Array:
    """mean ± margin, for a mean of terms whose absolute values have the mean `size`."""
    return mean + sign * (margin * (1 + 4 * jnp.finfo(count.dtype).eps) + rounding(count) * size)


class Hoeffding(_Rescaled):
    """The margin √(log(1 / level) / 2n)."""

    def unit_end(self, means: tuple, count: Array, level: Array, sign: Array) -> Array:
        return _moved(means[0], means[0], jnp.sqrt(-jnp.log(level) / (2 * count)), count, sign)


def _variance(first: Array, second: Array, count: Array) -> Array:
    """The sample variance, rounded up, from the means of z and z². With one row it is arbitrary."""
    spread = second * (1 + 3 * rounding(count)) - first * first + count * jnp.finfo(count.dtype).tiny
    return spread * (count / jnp.maximum(count - 1, 1))


class Bernstein(_Rescaled):
    """Maurer and Pontil's margin √(2 V L / n) + 7 L / (3 (n − 1)), with L = log(2 / level)."""

    center: Any = 0.0
    """What is taken from values in [0, 1] before they are squared. Near their mean, no digits are lost."""

    def terms(self, values: Array) -> tuple[Array, ...]:
        unit = self.unit(values)
        return unit, unit - self.center, (unit - self.center) ** 2

    def centered(self, means: tuple) -> "Bernstein":
        """This method, for a second pass over rows that gave these `means`."""
        return Bernstein(self.low, self.high, means[0])

    def unit_end(self, means: tuple, count: Array, level: Array, sign: Array) -> Array:
        evidence = jnp.log(2 / level)
        margin = jnp.sqrt(2 * evidence / count) * _root(_variance(means[1], means[2], count))
        return _moved(
            means[0], means[0], margin + 7 * evidence / (3 * jnp.maximum(count - 1, 1)), count, sign
        )


class Normal(Method):
    """The central limit theorem's margin z √(V / n), which promises nothing for any finite n."""

    center: Any = 0.0
    scale: Any = 1.0
    """Values less `center` are divided by this before they are squared."""

    def terms(self, values: Array) -> tuple[Array, ...]:
        moved = (values - self.center) / self.scale
        return moved, jnp.abs(moved), moved * moved

    def centered(self, means: tuple) -> "Normal":
        """This method, for a second pass over rows that gave these `means`."""
        usable = jnp.isfinite(means[1]) & (means[1] > jnp.finfo(means[1].dtype).tiny)
        return Normal(self.low, self.high, jnp.where(usable, means[0], 0), jnp.where(usable, means[1], 1))

    def end(self, means: tuple, count: Array, level: Array, sign: Array) -> Array:
        first, size, second = means
        center, scale = (jnp.broadcast_to(a, first.shape) for a in (self.center, self.scale))
        margin = -ndtri(level) * _root(_variance(first, second, count) / count)
        end = center + scale * _moved(first, size, margin, count, sign)
        end += sign * jnp.finfo(count.dtype).eps * jnp.abs(center)
        return jnp.where((count > 1) & (second < jnp.inf), end, sign * jnp.inf)


class Chebyshev(Method):
    """The margin √(variance / (α n)), for the true `variance`."""

    splits: ClassVar[bool] = False
    variance: Any

    def terms(self, values: Array) -> tuple[Array, ...]:
        return values, jnp.abs(values)

    def end(self, means: tuple, count: Array, level: Array, sign: Array) -> Array:
        deviation = _root(jnp.broadcast_to(self.variance, count.shape))
        return _moved(means[0], means[1], deviation / jnp.sqrt(level * count), count, sign)


class Markov(Method):
    """The lower bound mean × α, for values that are not negative."""

    def end(self, means: tuple, count: Array, level: Array, sign: Array) -> Array:
        return means[0] * level * (1 - rounding(count))


METHODS: dict[str, type[Method]] = {
    method.__name__.lower(): method
    for method in (Binomial, Betting, Chebyshev, Hoeffding, Bernstein, Markov, Normal)
}
