"""Linear fits in NumPy, SciPy and Clarabel alone: their objective, its minimum, and if it is attained."""

import dataclasses
import warnings
from typing import Any

import clarabel
import numpy as np
from scipy import linalg, optimize, sparse

import jaxrisk as jxr

SMOOTH = ["squared", "outputs", "huber", "logistic", "squared_hinge", "softmax", "poisson", "gamma"]
SHARP = ["absolute", "pinball", "hinge"]
OPEN = ["logistic", "softmax", "poisson"]
"""The losses whose infimum may not be attained."""


@dataclasses.dataclass(frozen=True)
class Case:
    """A fit's input. `kinds` names the penalties that carry l1, l2, lower and upper to the library."""

    name: str
    x: np.ndarray
    y: np.ndarray
    weights: Any = None
    offset: Any = None
    kinds: str = ""
    l1: Any = 0.0
    l2: Any = 0.0
    lower: Any = -np.inf
    upper: Any = np.inf
    setting: float = 0.5
    """τ or δ."""
    classes: int = 3
    intercept: bool = True

    def replace(self, **fields):
        return dataclasses.replace(self, **fields)

    def astype(self, dtype):
        """The case with every number rounded to `dtype`."""
        fields = {}
        for name, value in self.numbers.items():
            if value is not None and np.asarray(value).dtype.kind == "f":
                fields[name] = np.asarray(value, dtype)
        return self.replace(**fields)

    @property
    def numbers(self):
        """The fields that may be traced."""
        names = ("x", "y", "weights", "offset", "l1", "l2", "lower", "upper", "setting")
        return {name: getattr(self, name) for name in names}

    @property
    def shape(self):
        return (self.classes,) if self.name == "softmax" else self.y.shape[1:]

    @property
    def loss(self):
        losses = jxr.losses
        return {
            "squared": losses.Squared,
            "outputs": losses.Squared,
            "huber": lambda: losses.Huber(self.setting),
            "logistic": losses.Logistic,
            "squared_hinge": losses.SquaredHinge,
            "softmax": lambda: losses.Softmax(self.classes),
            "poisson": losses.Poisson,
            "gamma": losses.Gamma,
            "absolute": losses.Absolute,
            "pinball": lambda: losses.Pinball(self.setting),
            "hinge": losses.Hinge,
        }[self.name]()

    @property
    def penalty(self):
        penalties = jxr.penalties
        terms = {
            "l1": lambda: penalties.L1(self.l1),
            "l2": lambda: penalties.L2(self.l2),
            "net": lambda: penalties.ElasticNet(self.l1, self.l2),
            "box": lambda: penalties.Box(self.lower, self.upper),
        }
        return sum(terms[kind]() for kind in self.kinds.split("+")) if self.kinds else None

    def kept(self):
        """The case without its rows of weight 0, in float64, with weights that sum to 1 and an offset."""
        wide, count = self.astype(np.float64), len(self.x)
        weights = np.ones(count) if self.weights is None else np.asarray(self.weights, float)
        offset = np.zeros((count, *self.shape)) if self.offset is None else wide.offset
        keep = weights > 0
        x, y, weights = wide.x[keep].astype(float), wide.y[keep], weights[keep]
        return wide.replace(x=x, y=y, weights=weights / weights.sum(), offset=offset[keep])

    def per_column(self):
        """l1, l2, lower and upper, each shaped as the coefficients."""
        shape = (*self.shape, self.x.shape[1])
        return [np.broadcast_to(value, shape) for value in (self.l1, self.l2, self.lower, self.upper)]


def fit(case, **options):
    """The library's fit, which must warn once if it is not OK and otherwise not at all."""
    arguments = {"weights": case.weights, "offset": case.offset, "penalty": case.penalty}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", jxr.RiskWarning)
        result = jxr.fit_linear(case.loss, case.x, case.y, intercept=case.intercept, **arguments, **options)
    silent = result.status == jxr.Status.OK or (
        options.get("tol") == 0 and result.status != jxr.Status.STALLED
    )
    assert [warning.category for warning in caught] == ([] if silent else [jxr.RiskWarning])
    return result


def _slope_range(case):
    if case.name == "hinge":
        return -1.0 * (case.y == 1), 1.0 * (case.y != 1)
    return (-1.0, 1.0) if case.name == "absolute" else (-case.setting, 1 - case.setting)


def _kinks(case):
    return np.where(case.y == 1, 1.0, -1.0) if "hinge" in case.name else case.y


def losses_and_slopes(case, a):
    """Each row's loss at the actions `a`, and its derivative."""
    y, name = case.y.astype(a.dtype), case.name
    if name in SHARP:
        excess, (lower, upper) = a - _kinks(case), _slope_range(case)
        return np.maximum(lower * excess, upper * excess), np.where(excess > 0, upper, lower)
    if name in ("squared", "outputs"):
        return ((a - y) ** 2).reshape(len(a), -1).sum(axis=1), 2 * (a - y)
    if name == "huber":
        slopes = np.clip(a - y, -case.setting, case.setting)
        return slopes * (a - y - slopes / 2), slopes
    if name == "squared_hinge":
        short = np.maximum(1 - _kinks(case) * a, 0)
        return short**2, -2 * _kinks(case) * short
    if name == "logistic":
        up, down = np.logaddexp(0, a), np.logaddexp(0, -a)
        return y * down + (1 - y) * up, (1 - y) * np.exp(-down) - y * np.exp(-up)
    if name == "softmax":
        shares = y if y.ndim == 2 else y[:, None] == np.arange(a.shape[1])
        shifted = a - a.max(axis=1, keepdims=True)
        logs = shifted - np.logaddexp.reduce(shifted, axis=1, keepdims=True)
        return -np.where(shares > 0, shares * logs, 0).sum(axis=1), np.exp(logs) - shares
    if name == "poisson":
        t = a - np.log(np.where(y > 0, y, 1))
        return np.where(y > 0, y * (np.expm1(t) - t), np.exp(a)), np.exp(a) - y
    t = np.log(y) - a
    return np.expm1(t) - t, -np.expm1(t)


def objective(case, coef, intercept):
    """Risk + penalty, in extended precision."""
    case, coef = case.kept(), np.asarray(coef, np.longdouble)
    l1, l2, lower, upper = case.per_column()
    if ((coef < lower) | (coef > upper)).any():
        return np.inf
    actions = case.x @ coef.T + np.asarray(intercept, np.longdouble) + case.offset
    with np.errstate(all="ignore"):
        risk = case.weights @ losses_and_slopes(case, actions)[0]
    return risk + (l1 * np.abs(coef) + l2 * coef**2).sum()


def objective_of(case, result):
    return objective(case, result.predictor.coef, result.predictor.intercept)


def _standardized(case):
    """Z, whose last column is the intercept's, with the center and scale of the others."""
    center = case.weights @ case.x * case.intercept
    scale = np.abs(case.x - center).max(axis=0)
    varies = np.ptp(case.x, axis=0) > 0 if case.intercept else scale > 0
    scale = np.where(varies, scale, 1)
    return (
        np.c_[(case.x - center) / scale * varies, np.full(len(case.x), 1.0 * case.intercept)],
        center,
        scale,
    )


def _smooth_minimizer(case, z, l1, l2, bounds, start):
    """L-BFGS-B on the positive and negative parts of the parameters, and then Newton's method."""

    def smooth(params):
        losses, slopes = losses_and_slopes(case, z @ params.T + case.offset)
        return case.weights @ losses + (l2 * params**2).sum(), (case.weights * slopes.T) @ z + 2 * l2 * params

    def value_and_gradient(parts):
        parts = parts.reshape(2, *l1.shape)
        value, gradient = smooth(parts[0] - parts[1])
        return value + (l1 * parts).sum(), np.r_[(l1 + gradient).ravel(), (l1 - gradient).ravel()]

    options = {"ftol": 0, "gtol": 0, "maxiter": 300 if start is None else 15, "maxcor": 30, "maxls": 10}
    start = bounds[:, 0] if start is None else np.clip(np.r_[start.ravel(), -start.ravel()], *bounds.T)
    parts = optimize.minimize(
        value_and_gradient, start, jac=True, bounds=bounds, method="L-BFGS-B", options=options
    ).x
    params = np.subtract(*parts.reshape(2, *l1.shape))
    low, high = (bounds[: l1.size] - bounds[l1.size :, ::-1]).T.reshape(2, *l1.shape)
    # Newton's method stays on the face of the penalty that it starts on.
    low = np.where((l1 > 0) & (params >= 0), np.maximum(low, 0), low)
    high = np.where((l1 > 0) & (params <= 0), np.minimum(high, 0), high)
    # With thousands of parameters, these steps would take a minute.
    for _ in range(20 if params.size <= 2000 else 0):
        free, (value, gradient) = ((low < params) & (params < high)).ravel(), smooth(params)
        step = _newton_step(case, z, l2, params, (gradient + l1 * np.sign(params)).ravel(), free)
        trials = (np.clip(params - length * step, low, high) for length in (1, 0.3, 0.03, 1e-3))
        gains = ((value - smooth(t)[0] + (l1 * (np.abs(params) - np.abs(t))).sum(), t) for t in trials)
        if (better := next((t for gain, t in gains if gain > 1e-15 * value), None)) is None:
            break
        params = better
    return params


def _newton_step(case, z, l2, params, gradient, free):
    """In the `free` coordinates. A square root of the Hessian keeps directions that the Hessian loses."""
    actions, outputs = z @ params.T + case.offset, params.size // z.shape[1]
    width = 1e-6 * (np.abs(actions - case.y).mean() if case.name in ("squared", "outputs", "huber") else 1)
    moves = width * np.eye(outputs).reshape(outputs, *case.shape)
    slopes = np.array([[losses_and_slopes(case, actions + side * m)[1] for m in moves] for side in (1, -1)])
    curvatures = ((slopes[0] - slopes[1]) / (2 * width)).reshape(outputs, len(z), outputs).swapaxes(0, 1)
    if case.name == "softmax":
        curvatures = (np.eye(outputs) - 1 / outputs) @ curvatures @ (np.eye(outputs) - 1 / outputs)
    step = np.zeros(params.size)
    if free.any() and np.isfinite(curvatures).all():
        values, vectors = np.linalg.eigh(case.weights[:, None, None] * curvatures)
        roots = vectors * np.sqrt(np.where(values > 1e-8 * values[:, -1:], values, 0))[:, None]
        root = np.einsum("ikl,ij->ilkj", roots, z).reshape(-1, params.size)
        root = np.r_[root, np.diag(np.sqrt(2 * l2).ravel())][:, free]
        sizes = np.linalg.norm(root, axis=0) + 1e-100
        _, values, vectors = np.linalg.svd(np.linalg.qr(root / sizes, mode="r"))
        half = (vectors / values[:, None])[values > 1e-11 * values[0]] / sizes
        step[free] = half.T @ (half @ gradient[free])
    return step.reshape(params.shape)


def _sharp_minimizer(case, z, l1, l2, bounds, _):
    """A linear program in the parts of the parameters and of the residuals; with L2, a quadratic one."""
    count, width = z.shape
    lower, upper = _slope_range(case)
    target = _kinks(case) - case.offset
    unit = np.abs(target).mean() or 1.0
    cost = np.concatenate([l1, l1, case.weights * upper, -case.weights * lower])
    matrix = sparse.hstack([z, -z, -sparse.eye(count), sparse.eye(count)], "csc")
    bounds = np.r_[bounds / unit, [(0, np.inf)] * (2 * count)]
    if count <= 500 and not l2[(bounds[:, 0] < bounds[:, 1])[: 2 * width].reshape(2, -1).any(axis=0)].any():
        parts = optimize.linprog(cost, A_eq=matrix, b_eq=target / unit, bounds=bounds).x
    else:
        square = sparse.csc_matrix(np.triu(np.kron([[1, -1], [-1, 1]], np.diag(2 * unit * l2))))
        square.resize(len(cost), len(cost))
        ones, limited = sparse.eye(len(cost), format="csr"), np.isfinite(bounds[:, 1])
        settings = clarabel.DefaultSettings()
        settings.verbose, settings.tol_gap_abs, settings.tol_gap_rel, settings.tol_feas = False, *[1e-14] * 3
        rows = sparse.vstack([matrix, -ones, ones[limited]], "csc")
        sides = np.r_[target / unit, -bounds[:, 0], bounds[limited, 1]]
        cones = [clarabel.ZeroConeT(count), clarabel.NonnegativeConeT(len(sides) - count)]
        parts = np.array(clarabel.DefaultSolver(square, cost, rows, sides, cones, settings).solve().x)
    parts = bounds[:, 0] if parts is None else parts
    return unit * (parts[:width] - parts[width : 2 * width])


def minimizer(case, start=None):
    """The best coefficients and intercept that other solvers find, from zero or from a predictor."""
    case = case.kept()
    z, center, scale = _standardized(case)
    l1, l2, lower, upper = case.per_column()

    def padded(values, last):
        return np.concatenate([values, np.broadcast_to(last, case.shape)[..., None]], axis=-1)

    low, high = padded(lower * scale, -np.inf).ravel(), padded(upper * scale, np.inf).ravel()
    bounds = np.maximum(np.c_[np.r_[low, -high], np.r_[high, -low]], 0)
    if start is not None:
        coef = np.float64(start.coef)
        start = padded(coef * scale, np.float64(start.intercept) + coef @ center)
    solve = _sharp_minimizer if case.name in SHARP else _smooth_minimizer
    with np.errstate(all="ignore"):
        params = solve(case, z, padded(l1 / scale, 0), padded(l2 / scale**2, 0), bounds, start)
    if case.name == "softmax":
        # A drift of all classes together would cost the objective its last digits.
        params -= params.mean(axis=0) * padded((l1 + l2 == 0) & np.isinf(lower) & np.isinf(upper), True).all(
            axis=0
        )
    coef = np.clip(params[..., :-1] / scale, lower, upper)
    return coef, (params[..., -1] - coef.astype(np.longdouble) @ center) * case.intercept


def minimum(case, start=None):
    """An objective that is reached, so never below the infimum."""
    coef, intercept = minimizer(case, start)
    if case.name != "softmax":
        return objective(case, coef, intercept)
    # Away from an absent class, the other solvers can drift so far that even these actions lose digits.
    sizes = np.abs(case.kept().x) @ np.abs(coef).T + np.abs(intercept)
    return objective(case, coef, intercept) + np.finfo(np.longdouble).eps * sizes.max()


def null_objective(case):
    """What `tol` is relative to."""
    nearest = np.clip(0, case.lower, case.upper)
    best = minimum(case.replace(lower=nearest, upper=nearest))
    zero = objective(case, case.per_column()[0] * 0 + nearest, 0)
    return best if best > 1e-12 * zero else zero


def _gains(case, moves):
    """For `moves` of the actions: the gains of the entries whose loss falls for ever, and the other moves."""
    if case.name == "softmax":
        own = case.y[:, None] == np.arange(case.classes)
        return (moves[own][:, None] - moves)[~own], moves[:0, 0]
    signs = 1.0 * (case.y == 1) * (case.name == "logistic") - (case.y == 0)
    return (signs * moves.T).T[signs != 0], moves[signs == 0]


def is_separated(case):
    """Whether a linear program finds a direction along which the objective falls for ever."""
    if case.name not in OPEN:
        return False
    case = case.kept()
    case = case.replace(weights=np.full(len(case.x), 1 / len(case.x)))
    z, (l1, l2, lower, upper) = _standardized(case)[0], case.per_column()
    free, ones = (l1 == 0) & (l2 == 0), np.ones((*case.shape, 1))
    ends = [np.concatenate([free & np.isinf(bound), ones], axis=-1).ravel() for bound in (lower, upper)]
    movable = (ends[0] + ends[1]).reshape(ones.size, -1).any(axis=0)
    z, ends = z[:, movable], [end.reshape(ones.size, -1)[:, movable].ravel() for end in ends]
    if len(z) > 2000:
        # If some rows of full rank are not separated, then neither are all.
        some = np.unique(np.r_[z.argmin(axis=0), z.argmax(axis=0), 0 : len(z) : len(z) // 500])
        fewer = case.replace(x=case.x[some], y=case.y[some], weights=None, offset=None)
        if np.linalg.matrix_rank(z[some]) == np.linalg.matrix_rank(z) and not is_separated(fewer):
            return False
    moves = np.einsum("ij,kl->iklj", z, np.eye(ones.size)).reshape(len(z), *case.shape, -1)
    gains, others = _gains(case, moves)

    def best(still):
        sides = {"b_ub": np.zeros(len(gains)), "b_eq": np.zeros(len(still))}
        bounds = np.c_[-ends[0], ends[1]]
        return optimize.linprog(-gains.sum(axis=0), A_ub=-gains, A_eq=still, bounds=bounds, **sides).x

    reached = gains @ best(others)
    if reached.sum() > 1e-6 and reached.min() < -1e-12:
        # The solver lets rows move the wrong way by 1e-7. Those that it meant to stay must do so exactly.
        reached = gains @ best(linalg.orth(np.r_[others, gains[reached < 1e-7]].T, 1e-13).T)
    return reached.sum() > 1e-6


def _singular_values(case, eps):
    """Of the standardized columns, relative to the largest, and the size of their rounding in storage."""
    case = case.kept()
    z, center, scale = _standardized(case)
    z = z * np.sqrt(case.weights)[:, None]
    sizes = np.linalg.norm(z, axis=0) + 1e-100
    values = np.linalg.svd(z / sizes, compute_uv=False)
    stored = (np.abs(center) / scale / sizes[:-1])[sizes[:-1] > 1e-100].max(initial=0)
    return values / (values[0] or 1), eps * stored / (values[0] or 1)


def check_rank(case, result):
    """It counts every direction that is clear of rounding, and none that is far below it."""
    eps = np.finfo(result.objective.dtype).eps
    values, stored = _singular_values(case, eps)
    if result.rank is not None:
        least, most = (values > 128 * eps + stored).sum(), (values > eps).sum()
        assert least <= result.rank <= most, f"rank {result.rank} with {values}"


def has_faint_directions(case, result):
    """Whether the fit's rank leaves out directions that the data have."""
    return result.rank is not None and (_singular_values(case, 0)[0][result.rank :] > 1e-15).any()


def check_direction(case, direction):
    """It lowers some losses for ever, raises none, and costs no penalty."""
    eps = np.finfo(np.asarray(direction.coef).dtype).eps
    case, coef, intercept = case.kept(), np.float64(direction.coef), np.float64(direction.intercept)
    gains, others = _gains(case, case.x @ coef.T + intercept)
    slack = 1024 * eps * (np.abs(case.x) @ np.abs(coef).T + np.abs(intercept)).max()
    assert gains.max() > 0.1 and gains.min() >= -slack and (np.abs(others) <= slack).all(), "bad direction"
    l1, l2, lower, upper = case.per_column()
    blocked = (l1 + l2 > 0) | np.isfinite(np.where(coef > 0, upper, lower))
    assert not coef[blocked].any(), "penalized direction"


def rounding(case, result):
    """How far the objective moves if every term of every action changes in its last digit."""
    eps = np.finfo(np.asarray(result.objective).dtype).eps
    case, coef, intercept = (
        case.kept(),
        np.float64(result.predictor.coef),
        np.float64(result.predictor.intercept),
    )
    actions = case.x @ coef.T + intercept + case.offset
    unit = case.name in (*OPEN, "gamma", "hinge", "squared_hinge")
    sizes = eps * (np.abs(case.x) @ np.abs(coef).T + np.abs(intercept) + np.abs(case.offset) + unit)
    with np.errstate(all="ignore"):
        slopes = np.abs([losses_and_slopes(case, actions + side * sizes)[1] for side in (-4, 4)]).max(axis=0)
    # An L2 penalty feels errors of ε in coefficients that are themselves far smaller than the actions.
    value = abs(float(result.objective))
    # A row near a sharp kink may cross it.
    slopes = 1.0 if case.name in SHARP else slopes
    return (case.weights @ (slopes * sizes)).sum() + float(eps) * (value + unit * value**0.5)


def check_gap(case, result, best):
    """The objective is that of the returned predictor, and the gap covers its distance from `best`."""
    value, noise = objective_of(case, result), rounding(case, result)
    assert abs(value - float(result.objective)) <= 32 * noise, f"objective {result.objective}, not {value}"
    assert value - best <= float(result.gap) + noise / 64, f"gap {result.gap} below error {value - best}"


def check(case, result, best=None):
    """A default fit keeps every promise. Its gap meets `tol`, or else the rounding floor."""
    check_gap(case, result, minimum(case) if best is None else best)
    status = jxr.Status(int(result.status))
    expected = jxr.Status.NOT_ATTAINED if is_separated(case) else jxr.Status.OK
    assert status == expected, f"{status.name}, not {expected.name}, with gap {result.gap}"
    assert is_within_tolerance(case, result, float(result.gap)), f"gap {result.gap} above tol"
    if status == jxr.Status.NOT_ATTAINED:
        check_direction(case, result.direction)
    if result.history is not None:
        tol, history = _default_tol(result), np.float64(result.history)
        assert history[-1] == result.objective, "history ends elsewhere"
        slack = 32 * rounding(case, result) + 1e-4 * tol * history[0] + tol / 16 * history[1:]
        assert (np.diff(history) <= slack).all(), f"history rises: {history}"


def _default_tol(result):
    return 1e-10 if result.objective.dtype == np.float64 else 1e-5


def is_within_tolerance(case, result, distance):
    """Whether this `distance` from the minimum meets the default `tol`, or else the rounding floor."""
    tol = _default_tol(result)
    # The null objective of a single row can itself be at the level of rounding.
    at_zero = objective(case.replace(lower=0, upper=0), 0 * result.predictor.coef, 0)
    allowed = 2048 * rounding(case, result) + 64 * np.finfo(result.objective.dtype).eps * at_zero
    # The null objective is at least the minimum, so most fits pass without a search for it.
    return distance <= allowed + tol * float(
        result.objective - result.gap
    ) or distance <= allowed + 1.01 * tol * null_objective(case)
