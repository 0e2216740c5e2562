"""Results as rows, and rows as Markdown."""

from statistics import geometric_mean

from bench.contenders import NEWEST, OURS, is_ours

HEADINGS = (
    "work",
    "ours",
    "default tol",
    "first call",
    "reads",
    "against",
    "its time",
    "ratio",
    "newest JAX",
    "others",
)


def _number(value):
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _verdict(result):
    if result.outcome == "reached":
        return f"{result.contender} {_number(result.ms)}"
    if result.outcome == "stopped":
        return f"{result.contender} stopped at {_number(result.limit_ms)}"
    return f"{result.contender} {result.outcome}"


def compared(work, ours_ms, against, against_ms, **more):
    """A row for one work against one baseline. `more` may give `first_call_ms` and `others`."""
    times = {"ours_ms": ours_ms, "against_ms": against_ms, "ratio": against_ms / ours_ms}
    return {"work": work, "against": against, **times, **more}


def fit_rows(work, results, apart):
    """One row against the best peer or, if `apart`, one against each peer that reached the target."""
    reached = sorted((result for result in results if result.outcome == "reached"), key=lambda r: r.ms)
    peers = [result for result in reached if not is_ours(result.contender)]
    rivals = peers if apart else peers[:1]
    ours = next((result for result in results if result.contender == OURS), None)
    newest = next((result for result in reached if result.contender == NEWEST), None)
    shown = [*rivals, *(result for result in reached if is_ours(result.contender))]
    others = [_verdict(r) for r in results if r not in shown and r.outcome != "missing"]
    return [
        {
            "work": work,
            "ours_ms": ours and ours.ms,
            "default_ms": ours and ours.default_ms,
            "first_call_ms": ours and ours.first_call_ms,
            "reads": ours.ms / ours.read_ms if ours and ours.read_ms else None,
            "newest_ratio": rival.ms / newest.ms if rival and newest else None,
            "against": rival and rival.contender,
            "against_ms": rival and rival.ms,
            "ratio": rival.ms / ours.ms if rival and ours and ours.ms else None,
            "others": "; ".join(others),
        }
        for rival in rivals or [None]
    ]


def geometric_means(rows):
    """For each group of several works that all have a ratio: a mean that left out a loss would flatter us."""
    means = {}
    for group in dict.fromkeys(row["group"] for row in rows):
        members = [row for row in rows if row["group"] == group]
        if len({row["work"] for row in members}) > 1 and all((row["ratio"] or 0) > 0 for row in members):
            means[group] = geometric_mean(row["ratio"] for row in members)
    return means


def _line(cells):
    return f"| {' | '.join(cells)} |"


def cells(values):
    """A line of texts and numbers."""
    return _line(value if isinstance(value, str) else _number(value) for value in values)


def header(headings=HEADINGS):
    legend = "Times are in ms. A ratio above 1 means that jaxrisk is faster."
    return "\n".join([legend, "", _line(headings), _line(["---"] * len(headings))])


def line(row):
    ours = [_number(row.get(key)) for key in ("ours_ms", "default_ms", "first_call_ms", "reads")]
    theirs = [
        row["against"] or "",
        _number(row["against_ms"]),
        _number(row["ratio"]),
        _number(row.get("newest_ratio")),
    ]
    return _line([row["work"], *ours, *theirs, row.get("others", "")])


def footer(record):
    lines = [f"Geometric mean, {group}: {_number(mean)}×" for group, mean in record["means"].items()]
    machines = record["machines"].values()
    hardware = {m[key] for m in machines for key in ("cpu", "device") if m.get(key, "cpu") != "cpu"}
    kernels = {kernel for machine in machines for kernel in machine["blas"]}
    if hardware:
        lines.append(f"Ran on {'; '.join([*sorted(hardware), *sorted(kernels)])}")
    return "".join(f"\n- {text}" for text in [*lines, *record["notes"]])
