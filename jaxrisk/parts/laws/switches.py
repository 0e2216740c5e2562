"""Reading a traced program for the inputs that move its jumps and its kinks.

A switch counts as a jump unless its pieces are seen to meet.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from jaxrisk.parts.laws.formulas import OPERATIONS, Formula, Join, join_at

_STEPS = {"sign", "floor", "ceil", "round", "rem", "atan2"}
_CORNERS = {"abs", "max", "min", "clamp", "sort", "top_k", "cummax", "cummin"} | {
    f"reduce_{kind}{end}" for kind in ("", "window_") for end in ("max", "min")
}
# These change their answer only on a set of probability 0, unless a corner has made a value likely.
_POINT_TESTS = {"eq", "ne", "is_finite"}
_COPIES = {"broadcast_in_dim", "reshape", "squeeze", "copy", "copy_p", "convert_element_type"}
# A longer formula is tried in pieces, so that the time grows with the program's length alone.
_MOST_PARTS = 96
# `relu` has at most this many equations; special functions have more, and switch between approximations.
_SHORT = 8
_CALLS = {"jit", "pjit", "closed_call", "checkpoint", "remat2"}
# These choose pivots, or cut off a singular value that is rounding, and yet solve one smooth problem.
_SOLVERS = {"lu", "_lstsq"}


class _Sources(NamedTuple):
    """The inputs with which a value varies continuously, and those that move its jumps and its kinks."""

    smooth: frozenset = frozenset()
    steps: frozenset = frozenset()
    kinks: frozenset = frozenset()


def _union(parts: list[_Sources]) -> _Sources:
    return _Sources(*(frozenset().union(*side) for side in zip(_Sources(), *parts, strict=True)))


class _Switch(NamedTuple):
    """A place where a formula changes its form: where `side` changes its value."""

    side: Formula
    movers: frozenset
    name: str


class _Value(NamedTuple):
    """Each entry is `formula` of other arrays' entries. `sources` leaves out what its `switches` add."""

    formula: Formula
    sources: _Sources = _Sources()
    switches: frozenset = frozenset()


def _is_a(variable: Any, kind: Any = jnp.floating) -> bool:
    return hasattr(variable.aval, "dtype") and jnp.issubdtype(variable.aval.dtype, kind)


def _unknown(variable: Any, sources: _Sources) -> _Value:
    return _Value(Formula(flag=_is_a(variable, jnp.bool_)), sources)


def _literal(literal: Any) -> _Value:
    if np.ndim(literal.val) or np.iscomplexobj(literal.val):
        return _unknown(literal, _Sources())
    return _Value(Formula(constant=np.float64(literal.val)))


def _added_by(switch: _Switch, formula: Formula) -> _Sources:
    join = join_at(formula, switch.side)
    if join is Join.SMOOTH or (join is Join.UNSEEN and switch.name in _POINT_TESTS):
        return _Sources()
    if switch.name in _CORNERS:
        # Only a pole makes a jump of a corner, as in log |sum|.
        return _Sources() if join is Join.JUMP else _Sources(kinks=switch.movers)
    return _Sources(kinks=switch.movers) if join is Join.KINK else _Sources(steps=switch.movers)


def _operation(equation: Any) -> Callable | None:
    name = equation.primitive.name
    if not all(_is_a(v) or _is_a(v, jnp.bool_) for v in (*equation.invars, *equation.outvars)):
        return None
    if name == "integer_pow":
        return lambda base: np.power(base, float(equation.params["y"]))
    return OPERATIONS.get(name)


def _is_copy(equation: Any, inputs: list[_Value]) -> bool:
    if equation.primitive.name not in _COPIES or len(inputs) != 1:
        return False
    (given,), (made,) = equation.invars, equation.outvars
    if equation.primitive.name == "convert_element_type":
        return _is_a(made) and (inputs[0].formula.constant is not None or not _is_a(given, jnp.integer))
    return given.aval.shape == made.aval.shape or given.aval.size == 1


def _length(jaxpr: Any) -> int:
    return sum(1 + sum(map(_length, jaxprs_in_params(equation.params))) for equation in jaxpr.eqns)


class _Reading:
    """A walk through a program, whose `random` inputs have a continuous law."""

    def __init__(self, random: frozenset) -> None:
        self.random, self.settled = random, functools.cache(self._settled)
        self.seen: dict = {}

    def _settled(self, value: _Value) -> _Sources:
        return _union([value.sources, *(_added_by(switch, value.formula) for switch in value.switches)])

    def program(self, jaxpr: Any, inputs: list[_Value]) -> list[_Value]:
        known = {v: _unknown(v, _Sources()) for v in jaxpr.constvars}
        known.update(zip([*jaxpr.invars, *jaxpr.constvars], inputs, strict=False))

        def read(variables: Any) -> list[_Value]:
            return [_literal(v) if isinstance(v, Literal) else known[v] for v in variables]

        for equation in jaxpr.eqns:
            known.update(zip(equation.outvars, self.equation(equation, read(equation.invars)), strict=True))
        return read(jaxpr.outvars)

    def equation(self, equation: Any, inputs: list[_Value]) -> list[_Value]:
        name, inner = equation.primitive.name, list(jaxprs_in_params(equation.params))
        if _SOLVERS & {name, equation.params.get("name")}:
            return [_unknown(v, _union([*map(self.settled, inputs)])) for v in equation.outvars]
        if name in _CALLS and inner:
            return self.program(inner[0], inputs)
        if _is_copy(equation, inputs):
            return inputs
        if name == "select_n" and len(inputs) == 3:
            # A check of validity: where it fails, there is no risk to differentiate.
            for kept, other in (inputs[1:], inputs[:0:-1]):
                if np.isnan(other.formula.constant or 0):
                    return [kept]
        if name == "custom_jvp_call":
            return self.vouched(equation, inputs, inner[0])
        found = self.elementwise(equation, inputs)
        made = (
            [found] if found else list(map(_unknown, equation.outvars, self.opaque(equation, inputs, inner)))
        )
        if inner:
            return made
        # `x[0]`, written twice, is one unknown.
        operands = (v if v.formula.constant is None else v.formula.constant for v in inputs)
        shapes = (str(v.aval) for v in equation.invars)
        return self.seen.setdefault((name, str(equation.params), *operands, *shapes), made)

    def vouched(self, equation: Any, inputs: list[_Value], jaxpr: Any) -> list[_Value]:
        """Whoever wrote a custom derivative answers for it. Only a short function is read, for its kinks."""
        given = _union([self.settled(v) for v in inputs])
        if _length(jaxpr) <= _SHORT:
            ends = self.program(jaxpr, inputs)
            found = _union([self.settled(v) for v in ends])
            if found.steps <= given.steps and (found.smooth or not given.smooth):
                return ends
        return [_unknown(v, given) for v in equation.outvars]

    def moving(self, equation: Any, sources: list[_Sources]) -> frozenset:
        """The inputs that vary the real operands, if chance does so too."""
        real = _union([part for part, v in zip(sources, equation.invars, strict=True) if _is_a(v)]).smooth
        return real if real & self.random else frozenset()

    def elementwise(self, equation: Any, inputs: list[_Value]) -> _Value | None:
        name, operation = equation.primitive.name, _operation(equation)
        if operation is None:
            return None
        formula = Formula(operation, tuple(v.formula for v in inputs))
        sources = [v.sources for v in inputs]
        whole, switches = _union(sources), frozenset().union(*(v.switches for v in inputs))
        movers, test = self.moving(equation, sources), _is_a(equation.outvars[0], jnp.bool_)
        if test and _is_a(equation.invars[0]):
            related = len({v for v in inputs if v.formula.constant is None}) == 2
            if name in _POINT_TESTS and movers and whole.kinks and related:
                # As in `scores == scores.max()`, where the formula does not know that the sides are related.
                return _unknown(
                    equation.outvars[0], _Sources(steps=_union([*map(self.settled, inputs)]).steps | movers)
                )
            if not switches and (not movers or name in _POINT_TESTS):
                # It may have either answer, also one that arbitrary numbers would never give.
                return None
        if len(formula.parts) > _MOST_PARTS:
            return None
        if test or name == "sign":
            whole = whole._replace(smooth=frozenset())
        if movers and (test or name in _STEPS):
            switches |= {_Switch(formula, movers, name)}
        elif movers and name in _CORNERS:
            side = Formula(lambda a, b=0: a > b, formula.arguments)
            switches |= {_Switch(side, movers, name)}
        return _Value(formula, whole, switches)

    def opaque(self, equation: Any, inputs: list[_Value], inner: list) -> list[_Sources]:
        name, sources = equation.primitive.name, [self.settled(v) for v in inputs]
        whole, movers = _union(sources), self.moving(equation, sources)
        if name == "stop_gradient":
            # As in a softmax, whose largest entry cancels.
            whole = whole._replace(kinks=frozenset())
        for jaxpr in () if name.startswith("custom_") else inner:
            ends = self.program(jaxpr, [_unknown(v, whole) for v in jaxpr.invars])
            whole = _union([whole, *map(self.settled, ends)])
        if inner:
            return [whole] * len(equation.outvars)
        if name in _CORNERS:
            whole = whole._replace(kinks=whole.kinks | movers)
        real = any(part.smooth and _is_a(v) for part, v in zip(sources, equation.invars, strict=True))
        steps = whole.steps if name in _POINT_TESTS else whole.steps | movers
        stepped = _Sources(whole.smooth if name in ("rem", "atan2") else frozenset(), steps)
        return [stepped if real and (name in _STEPS or not _is_a(v)) else whole for v in equation.outvars]


def movers_of(jaxpr: Any, random: list) -> tuple[frozenset, frozenset]:
    """The places, among a program's inputs and then its constants, of those that move a jump, and a kink.

    `random` says for each input whether it has a continuous law.
    """
    reading = _Reading(frozenset(place for place, flag in enumerate(random) if flag))
    variables = [*jaxpr.invars, *jaxpr.constvars]
    given = [_unknown(v, _Sources(frozenset([place]))) for place, v in enumerate(variables)]
    ends = _union([reading.settled(end) for end in reading.program(jaxpr, given)])
    return ends.steps, ends.kinks
