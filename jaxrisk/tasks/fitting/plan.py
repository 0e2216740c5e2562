"""Which method a fit starts with, and whether it can be afforded. Only shapes and declarations matter."""

import enum
import math

from jaxrisk.parts.losses.base import PiecewiseLoss, is_sharp
from jaxrisk.parts.losses.undeclared import Undeclared
from jaxrisk.parts.penalties import terms_of
from jaxrisk.parts.precision import float_dtype
from jaxrisk.passes.storage.base import Stored
from jaxrisk.passes.storage.placement import device_bytes
from jaxrisk.passes.storage.sparse import Sparse
from jaxrisk.problems.building import Data
from jaxrisk.problems.linear import MOST_PARAMETERS

FIRST_ORDER_STEPS = 10_000
"""The default limit for methods that use no Hessian."""

# The sizes of working sets, in columns. Each is tried only if it leaves out at least half of them.
_WORKING_SETS = (120, 480, 2000)
# A working set's columns, or all of a few rows, are held as a dense array of at most this many numbers.
_WORKING_NUMBERS = 1 << 26
# With many outputs and more parameters than this, one Hessian costs more than all the steps of L-BFGS.
_COSTLY_ORDER = 1500
# The same for sparse rows with any number of outputs, whose passes are cheap while their Hessians are not.
_COSTLY_SPARSE_ORDER = 200
# A Hessian is dense, however cheap a pass over sparse rows is. Above this order, L-BFGS does better.
_SPARSE_TABLEAU = 800
# With more rows than this, factoring their products at each step costs more than all the steps of L-BFGS.
_FEW_ROWS = 2048
# Below this many entries of x, passes are so cheap that least squares is refined to the last digit.
_REFINED_ENTRIES = 1 << 17
# The most multiplications to spend on the rank of a fit that has no other use for it.
_CHEAP_RANK = 5e8
_CHEAP_SPARSE_RANK = 1e8
# No machine is asked about a need smaller than this.
_SMALL_BYTES = 1 << 28
# Roughly what a step takes on two CPU cores: at least, for each entry of x, for each loss, and for each
# multiplication in a matrix product. They only decide when a long call first returns to the host.
_STEP_SECONDS, _ENTRY_SECONDS, _LOSS_SECONDS, _PRODUCT_SECONDS = 1e-5, 5e-10, 1e-8, 2e-11


class Method(enum.Enum):
    """What the first stage runs."""

    NEWTON = enum.auto()
    MOMENTS = enum.auto()
    ROW_SPACE = enum.auto()
    WORKING_SET = enum.auto()
    QUASI_NEWTON = enum.auto()
    CAREFUL = enum.auto()
    """Nothing: the fit needs the column space from the start."""


class Plan:
    """The facts about a fit that decide its methods."""

    def __init__(self, data: Data) -> None:
        kinds, loss = {kind for kind, _ in terms_of(data.penalty)}, data.loss
        self.count, self.outputs = data.x.shape[0], math.prod(data.shape)
        self.width = data.x.shape[1] + data.intercept
        self.entries = data.x.entries if isinstance(data.x, Stored) else math.prod(data.x.shape)
        self.sparse = isinstance(data.x, Sparse)
        self.order = self.width * (1 if loss.quadratic else self.outputs)
        self.kinked = bool(kinds & {"l1", "lower"})
        self.shrunk = bool(kinds & {"l1", "l2"})
        self.sharp = is_sharp(loss)
        self.piecewise = isinstance(loss, PiecewiseLoss) and not loss.quadratic
        """Whether the loss's curvature jumps."""
        self.smooth = not (self.kinked or self.piecewise)
        """Whether the objective has two derivatives everywhere."""
        self.proven = "other" not in kinds and not isinstance(loss, Undeclared)
        self.square = self.order <= MOST_PARAMETERS
        """Whether a matrix of the Hessian's size is affordable."""
        self.working_sets = [
            size
            for size in _WORKING_SETS
            if self.kinked
            and self.proven
            and not self.sharp
            and 2 * size <= self.width
            and 2 * size * self.order <= MOST_PARAMETERS * self.width
            and size * self.count <= _WORKING_NUMBERS
        ]
        self.wants_rank = data.ranked
        self.method = self._method(loss.quadratic)

    def _method(self, quadratic: bool) -> Method:
        if not self.proven:
            return Method.QUASI_NEWTON
        wide = self.count < self.width and not self.kinked
        few = (
            (self.square or self.count <= _FEW_ROWS) and self.entries <= _WORKING_NUMBERS and not self.sparse
        )
        if wide and few and self.shrunk and self.order == self.width:
            return Method.ROW_SPACE
        if self.sharp:
            return Method.CAREFUL
        if self.working_sets:
            cheap = self.sparse and self.shrunk and self.order > _SPARSE_TABLEAU
            return Method.QUASI_NEWTON if cheap else Method.WORKING_SET
        affordable = _COSTLY_SPARSE_ORDER if self.sparse else max(self.width, _COSTLY_ORDER)
        costly = self.shrunk and not self.kinked and self.order > affordable
        if costly or not self.square:
            return Method.QUASI_NEWTON
        if wide:
            return Method.NEWTON if self.shrunk and self.smooth else Method.CAREFUL
        return Method.MOMENTS if quadratic and self.count * self.width > _REFINED_ENTRIES else Method.NEWTON

    @property
    def ranked(self) -> bool:
        """Whether the fit reports its rank."""
        cost = self.count * self.width * min(self.count, self.width)
        cheap = cost <= (_CHEAP_SPARSE_RANK if self.sparse else _CHEAP_RANK)
        return (
            self.wants_rank
            and self.square
            and (cheap or not (self.method is Method.WORKING_SET or (self.sparse and self.shrunk)))
        )

    @property
    def affords_tableau(self) -> bool:
        """Whether `solvers/homotopy.py` can take all columns at once."""
        affordable = _SPARSE_TABLEAU if self.sparse else MOST_PARAMETERS
        return self.order <= affordable and self.order == self.outputs * self.width

    def step_seconds(self, *, hessian: bool = False) -> float:
        """Roughly how long a step takes that reads all rows once, and may build a `hessian` from them."""
        products = self.entries * self.outputs * (self.order if hessian else 1)
        reading = self.entries * _ENTRY_SECONDS + self.count * self.outputs * _LOSS_SECONDS
        return _STEP_SECONDS + reading + products * _PRODUCT_SECONDS

    @property
    def default_steps(self) -> int:
        """Enough for any problem that the method suits."""
        return 500 if self.square and self.proven else FIRST_ORDER_STEPS


def check_affordable(plan: Plan, data: Data) -> None:
    """Refuse a fit that is too large for any method, or for this machine."""
    if not plan.square and (plan.sharp or (plan.proven and not plan.shrunk)):
        raise ValueError(too_many_parameters(plan, data))
    # Square matrices, the memory of L-BFGS, and vectors with one entry for each row.
    numbers = 8 * (plan.order if plan.square else plan.outputs) ** 2 + 40 * plan.outputs * plan.width
    vectors = 40 if plan.sharp else 6 * (plan.outputs if plan.sparse else 1)
    needed = (numbers + vectors * plan.count) * float_dtype(data.x).itemsize
    if needed > _SMALL_BYTES and needed > (available := device_bytes()):
        raise ValueError(
            f"This fit, of {plan.count:,} rows, {plan.width:,} columns and {plan.outputs:,} outputs, "
            f"needs about {needed / 1e9:,.1f} GB of working memory, but the device has "
            f"{available / 1e9:,.1f} GB. Use fewer rows, columns or outputs, or float32 data. "
            "Class labels must count from 0 without gaps."
        )


def too_many_parameters(plan: Plan, data: Data) -> str:
    """Why a fit above the limit is refused."""
    size = plan.order**2 * float_dtype(data.x).itemsize / 1e9
    return (
        f"This fit has {plan.order:,} parameters, so a square matrix of them takes {size:,.1f} GB. Above "
        f"{MOST_PARAMETERS:,}, a fit needs a smooth loss (SquaredHinge for Hinge, Huber for Absolute) "
        "and an L1 or L2 penalty whose strength is positive for every column."
    )
