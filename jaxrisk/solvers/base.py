"""What a named solver provides, and the single step that it offers to users who own their loop."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from jaxrisk.parts.control import choose, compiled
from jaxrisk.parts.precision import is_bare
from jaxrisk.parts.readable import Readable
from jaxrisk.parts.status import Status
from jaxrisk.problems.building import unstandardized
from jaxrisk.problems.flat import Flat
from jaxrisk.problems.linear import Point, Problem
from jaxrisk.problems.objective import Function, read_function


class Iteration(NamedTuple):
    """A method that is ready to run: `update(point, memory)` gives the next parameters and memory."""

    problem: Any
    update: Callable[[Point, Any], tuple[Array, Any]]
    memory: Any = None
    """The first memory, or a function that gives it from the first parameters."""
    descends: bool = True
    """Whether a step that raises the objective shows that the method's premise is false."""

    def memory_at(self, start: Array) -> Any:
        """The first memory."""
        return self.memory(start) if callable(self.memory) else self.memory


class State(NamedTuple):
    """What a solver carries from one `step` to the next."""

    memory: Any
    objective: Array
    """At the parameters that the last step was given."""
    status: Array
    """`INFINITE` or `INVALID` if that objective is not finite; else `STALLED` if the step was refused."""


class Solver(Readable):
    """The base of the solvers that can be named."""

    checked: ClassVar[bool] = False
    """Whether every step is tested against the objective, also with `tol=0` and in `step`."""

    @abc.abstractmethod
    def bind(self, flat: Any) -> Iteration:
        """The iteration for a `Flat`. With `prepare` as it is, also for a linear fit's `Problem`.

        Both have `penalty` and `evaluate`.
        """

    def prepare(self, problem: Problem) -> Iteration:
        """The iteration for a linear fit, by default in the user's own coordinates."""
        return self.bind(unstandardized(problem))

    def init(self, objective: Callable, params: Any, args: Any = ()) -> State:
        """The state before the first step on `objective(params, *args)`."""
        return (_init_compiled if is_bare() else _init)(self, read_function(objective, params, args))

    def step(self, objective: Callable, params: Any, args: Any, state: State) -> tuple[Any, State]:
        """The parameters and the state after one step. `args` may differ from step to step."""
        if not isinstance(state, State):
            raise TypeError(f"state must come from the solver's init or step, but is {type(state).__name__}.")
        function = read_function(objective, params, args)
        params, state = (_step_compiled if is_bare() else _step)(self, function, state.memory)
        return function.whole(params), state


def _state(memory: Any, objective: Array, taken: Any) -> State:
    failure = jnp.where(objective == jnp.inf, Status.INFINITE, Status.INVALID)
    status = jnp.where(jnp.isfinite(objective), jnp.where(taken, Status.OK, Status.STALLED), failure)
    return State(memory, objective, status.astype(jnp.int32))


def _init(solver: Solver, function: Function) -> State:
    flat = Flat(function)
    return _state(solver.bind(flat).memory_at(flat.start), flat.values(flat.start)[0], True)


def _step(solver: Solver, function: Function, memory: Any) -> tuple[Any, State]:
    flat = Flat(function)
    point = flat.evaluate(flat.start)
    trial, after = solver.bind(flat).update(point, memory)
    taken = jnp.isfinite(trial).all()
    if solver.checked:
        taken &= is_no_rise(point, flat.values(trial)[0])
    params, memory = choose(taken, (trial, after), (point.params, memory))
    return flat.unravel(params), _state(memory, point.objective, taken)


def is_no_rise(start: Point, objective: Array) -> Array:
    """Whether `objective` is finite and, up to rounding, at most that at `start`."""
    return jnp.isfinite(objective) & (objective <= start.objective + 2 * start.rounding)


_init_compiled, _step_compiled = compiled(_init), compiled(_step)
