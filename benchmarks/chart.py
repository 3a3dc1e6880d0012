"""Draw what throughput.py measured, as ratios to the peer.

python benchmarks/chart.py results.jsonl docs/throughput.svg
"""

import argparse
import json
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from aminoflow.models.architecture import PRESETS

JOBS = {"pretrain": "Pretraining", "embed": "Embedding"}
COLOURS = {"bf16": "#0072b2", "fp8": "#e69f00"}
BAR_WIDTH = 0.38


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    results = [json.loads(line) for line in arguments.results.read_text().splitlines()]
    # A later line replaces an earlier one.
    rates = {(r["model"], r["job"], r["side"]): r["tokens_per_second"] for r in results}
    models = [model for model in PRESETS if any(r["model"] == model for r in results)]
    figure = Figure(figsize=(8.5, 3.2), layout="constrained")
    for axes, (job, title) in zip(figure.subplots(1, 2, sharey=True), JOBS.items(), strict=True):
        for index, (side, colour) in enumerate(COLOURS.items()):
            ratios = [
                rates.get((model, job, side), np.nan) / rates.get((model, job, "peer"), np.nan)
                for model in models
            ]
            places = np.arange(len(models)) + (index - 0.5) * BAR_WIDTH
            bars = axes.bar(places, ratios, BAR_WIDTH, color=colour, label=side)
            axes.bar_label(bars, fmt="%.2f", fontsize=8)
        axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label="transformers, bf16")
        axes.set_xticks(range(len(models)), [model.split("-")[-1].upper() for model in models])
        axes.set_title(title)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("Times the peer's tokens a second")
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "aminoflow"}):
        figure.savefig(arguments.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
