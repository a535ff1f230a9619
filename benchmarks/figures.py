"""Draw the README's figure, docs/few-labels.png, from the saved results of adapt.py: python benchmarks/figures.py"""

from statistics import fmean

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MultipleLocator
from tables import ADAPT_DATASETS, DATASET_TITLES, PROJECT_DIRECTORY, read_rows

FIGURE_PATH = PROJECT_DIRECTORY / "docs" / "few-labels.png"
# The results have a fifth accuracy, with all labels, whose label count differs between the datasets.
LABELS_PER_CLASS = (1, 4, 10, 40)
# 1600 x 400 px. A README shows it at about half that width, so the text is large.
FIGURE_SIZE_INCHES = (10, 2.5)
DOTS_PER_INCH = 160
# The panels share one scale, so that the gains can be compared between datasets.
ACCURACY_LIMITS = (36, 102)
ADAPT_COLOR = "#0b62c4"
BASELINE_COLOR = "#6b7280"
# The distance, in points, between a marker and the accuracy that is printed next to it.
ANNOTATION_OFFSET = 5
STYLE = {
    "figure.constrained_layout.h_pad": 0.06,
    "figure.constrained_layout.w_pad": 0.09,
    "font.size": 10,
    "axes.titlesize": 11,
    "axes.titleweight": "bold",
    "axes.edgecolor": "#9ca3af",
    "axes.spines.left": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "grid.color": "#e5e7eb",
    "lines.linewidth": 2,
    "lines.markersize": 4.5,
    "xtick.color": "#9ca3af",
    "xtick.labelcolor": "#374151",
    "ytick.labelcolor": "#374151",
    "ytick.left": False,
}


def draw_panel(axes, dataset_name):
    """Plot both models' accuracy against the labels per class, and print the accuracies with one label."""
    frozen_row, adapted_row = read_rows(f"adapt-{dataset_name}")
    point_count = len(LABELS_PER_CLASS)
    frozen = frozen_row["accuracies"][:point_count]
    adapted = [fmean(seed_accuracies) for seed_accuracies in adapted_row["accuracies"][:point_count]]

    axes.fill_between(LABELS_PER_CLASS, frozen, adapted, color=ADAPT_COLOR, alpha=0.1, linewidth=0)
    axes.plot(LABELS_PER_CLASS, adapted, "o-", color=ADAPT_COLOR, label="twinview adapt", zorder=3)
    axes.plot(LABELS_PER_CLASS, frozen, "s--", color=BASELINE_COLOR, label="Frozen DINOv2-S", linewidth=1.5)
    for accuracy, color, offset, alignment in (
        (adapted[0], ADAPT_COLOR, ANNOTATION_OFFSET, "bottom"),
        (frozen[0], BASELINE_COLOR, -ANNOTATION_OFFSET, "top"),
    ):
        axes.annotate(
            f"{accuracy:.0f}",
            xy=(LABELS_PER_CLASS[0], accuracy),
            xytext=(-2, offset),
            textcoords="offset points",
            color=color,
            horizontalalignment="center",
            verticalalignment=alignment,
            bbox={"facecolor": "white", "linewidth": 0, "pad": 0.5},  # Hides the grid line behind the text.
        )

    axes.set(title=DATASET_TITLES[dataset_name], xscale="log", ylim=ACCURACY_LIMITS)
    axes.margins(x=0.1)
    axes.set_xticks(LABELS_PER_CLASS, map(str, LABELS_PER_CLASS))
    axes.minorticks_off()
    axes.yaxis.set_major_locator(MultipleLocator(20))
    axes.grid(axis="y")
    axes.set_axisbelow(True)


@rc_context(STYLE)
def main():
    figure = Figure(figsize=FIGURE_SIZE_INCHES, dpi=DOTS_PER_INCH, layout="constrained")
    panels = figure.subplots(1, len(ADAPT_DATASETS), sharey=True)
    for axes, dataset_name in zip(panels, ADAPT_DATASETS, strict=True):
        draw_panel(axes, dataset_name)
    panels[0].set_ylabel("Balanced accuracy (%)")
    panels[len(panels) // 2].set_xlabel("Labels per class")
    panels[0].legend(loc="lower center", frameon=False, borderaxespad=0.5, handlelength=1.6, fontsize=9.5)
    figure.savefig(FIGURE_PATH, facecolor="white")


if __name__ == "__main__":
    main()
