"""Draw the headline ratios of a run of `python -m bench headline`."""

import argparse
import json
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from bench.workloads import HEADLINE

SERIES = {"ratio": ("oldest supported JAX", "o"), "newest_ratio": ("newest JAX", "D")}
TICKS = (0.5, 1, 3, 10, 30, 100)


def draw(rows):
    """Each workload against its best peer."""
    best = {}
    for row in sorted((r for r in rows if r["work"] in HEADLINE and r["ratio"]), key=lambda r: r["ratio"]):
        best.setdefault(HEADLINE[row["work"]], row)
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    for key, (label, marker) in SERIES.items():
        axes.plot([row[key] for row in best.values()], list(best), marker, label=label, alpha=0.8)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlabel="speed against the best peer, at equal accuracy")
    axes.set_xticks(TICKS, [f"{tick}×" for tick in TICKS])
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    return figure


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.plot", description=__doc__)
    parser.add_argument("--json", type=Path, default="out/bench.json", help="default: %(default)s")
    parser.add_argument("--to", type=Path, default="docs/headline.svg", help="default: %(default)s")
    options = parser.parse_args()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "jaxrisk"}):
        rows = json.loads(options.json.read_text())["rows"]
        draw(rows).savefig(options.to, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
