"""What Newton's method knows before its loop, and what it carries through it."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrisk.problems.linear import Point, Problem
from jaxrisk.problems.moments import Moments
from jaxrisk.solvers.curvature import Model
from jaxrisk.solvers.driver import Limits, Progress

FAST = 0.03
"""A step is slow unless it shrinks the predicted gain by this factor."""

# A Hessian of fewer multiplications than this is built at every step, in full precision.
_TINY_HESSIAN = 2e6


class Run(NamedTuple):
    """What is settled before the loop."""

    problem: Problem
    thin: Problem | None
    limits: Limits
    patient: bool
    """Whether to go on through singular Hessians, and not leave them to a more careful solver."""
    from_null: bool
    """Whether the run starts at the null model, and knows its objective."""
    separated: Any = False
    """Whether it is already known that no minimizer exists."""

    @classmethod
    def of(cls, problem: Problem, limits: Limits, *, patient: bool, from_null: bool = False) -> "Run":
        """The run whose thin rows are the problem's subset, if it has one."""
        design, patient = problem.design, patient or problem.penalty.kinked
        if design.subset is None:
            return cls(problem, None, limits, patient, from_null)
        thin = problem.replace(design=design.thinned(design.dtype if patient else jnp.float32))
        return cls(problem.replace(design=design.replace(subset=None)), thin, limits, patient, from_null)

    @property
    def curved(self) -> Problem:
        """The rows that Hessians and proofs read."""
        return self.problem if self.thin is None else self.thin

    @property
    def share(self) -> float:
        """Which part of all rows those are."""
        return self.curved.design.count / self.problem.design.count

    @property
    def tiny(self) -> bool:
        """Whether a Hessian costs about as little as a pass."""
        return self.thin is None and self.problem.design.count * self.problem.order**2 <= _TINY_HESSIAN

    @property
    def secant(self) -> bool:
        """Whether BFGS updates serve between Hessians."""
        return not (self.tiny or self.problem.penalty.kinked or self.problem.loss.quadratic)

    @property
    def dtype(self) -> Any:
        """Of the Hessian's products. A preconditioner needs few digits."""
        return jnp.float32 if not self.patient and (self.secant or self.thin) else self.problem.design.dtype

    def passes(self, share: Any) -> Any:
        """What reading this `share` of the rows counts for."""
        return jnp.float32(0 if isinstance(self.problem, Moments) else share)


class State(NamedTuple):
    """A run between two readings of the rows."""

    progress: Progress
    start: Point
    goal: Array
    length: Array
    """How far to go toward the goal next. A trial of length 0 is always accepted."""
    gain: Array
    """What the step to `goal` would gain to first order: twice the distance from the minimum."""
    model: Model
    improved: Array | None
    """The model's matrix after BFGS updates."""
    age: Array
    """Steps since the model was built; negative if it must be built anew."""
    polishing: Array
    """Whether the gap is small enough, and the next step is only for the digits of the parameters."""
    warm_turns: Array | None
    """How many more turns may read the thin rows alone."""
    failures: Array | None
    """How many steps from fresh Hessians of the thin rows were rejected."""

    @property
    def trial(self) -> Array:
        """Where to read the rows next."""
        params = self.start.params
        moved = jnp.where(self.length == 1, self.goal, params + self.length * (self.goal - params))
        return jnp.where(self.length > 0, moved, params)

    @property
    def warming(self) -> Any:
        """Whether those are the thin rows."""
        return np.False_ if self.warm_turns is None else self.warm_turns > 0

    @property
    def blank_sums(self) -> tuple:
        """Arrays shaped as `Problem.sums`."""
        return self.start.risk, self.start.steepness, self.start.gradient
