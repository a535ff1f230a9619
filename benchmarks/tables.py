"""Write the manual's tables from the saved results: python benchmarks/tables.py

It replaces the text between `<!-- table NAME -->` and `<!-- end -->` in the README and the docs. It needs only the
standard library.
"""

import json
import re
from collections import defaultdict
from pathlib import Path
from statistics import fmean, geometric_mean, stdev

PROJECT_DIRECTORY = Path(__file__).resolve().parents[1]
RESULTS_DIRECTORY = PROJECT_DIRECTORY / "benchmarks" / "results"
TABLE_PATTERN = re.compile(r"(?P<start><!-- table (?P<name>\w+) -->\n).*?(?P<end><!-- end -->)", re.DOTALL)
# The datasets of adapt.py, in the order of its table and its figure.
ADAPT_DATASETS = ("imagenette", "eurosat", "cifar10", "trashnet", "elpv")
COVERAGE_DATASETS = (*ADAPT_DATASETS, "elpv-10%", "kolektor-10%", "coffee")
# The label samplers whose interval widths the coverage table shows.
WIDTH_SAMPLERS = ("30 picked", "60 random", "10 per class, picked")
DATASET_TITLES = {
    "imagenette": "Imagenette",
    "eurosat": "EuroSAT",
    "cifar10": "CIFAR-10",
    "trashnet": "TrashNet",
    "elpv": "ELPV",
    "kolektor": "Kolektor",
    "elpv-10%": "ELPV, 10% defects",
    "kolektor-10%": "Kolektor, 10% defects",
    "coffee": "Coffee",
    "eurosat-mixed-quality": "EuroSAT, mixed JPEG quality",
    "synthetic-pages": "Synthetic text pages",
    "synthetic-fixed-camera": "Synthetic fixed-camera frames",
    "synthetic-color-variants": "Synthetic color variants",
    "synthetic-steel": "Synthetic steel surfaces",
}
ANOMALIB_MODEL_TITLES = {"anomaly_dino": "AnomalyDINO", "patchcore": "PatchCore"}
# The first six are Wang & Liu's results on CIFAR-10, and the others are SimCLR's on ImageNet.
PUBLISHED_RESULTS = {
    "Uniformity falls with τ": "3.86 against 2.96",
    "Tolerance rises with τ": "0.37 against 0.04",
    "Accuracy peaks at an intermediate τ": "83.3 against 82.2",
    "The simple loss is worse than the ordinary loss": "83.3 against 74.8",
    "Hard negatives improve the simple loss": "84.8 against 74.8",
    "The hard loss stays more uniform at a high τ": "3.86 against 2.96",
    "Crop with color distortion beats either alone": "Figure 5",
    "Stronger color distortion helps contrastive training": "63.2 against 59.6",
    "Stronger color distortion hurts supervised training": "77.0 against 75.7",
    "A nonlinear head beats a linear one": "By 3 points",
    "A nonlinear head beats none": "By over 10 points",
    "h beats z": "By over 10 points",
    "h predicts the rotation better than z": "67.6 against 25.6",
    "NT-Xent beats the other losses": "63.9 against 57.9",
    "Semi-hard mining improves the other losses": "57.9 against 51.6",
    "Normalization helps": "64.4 against 57.2",
    "Longer training helps": "68.0 against 64.5",
    "A large batch helps a short run": "64.5 against 62.8",
    "A wider encoder is better": "74.2 against 69.3",
    "A deeper encoder is better": "Figure 7",
}
# Smaller values get more digits or a smaller unit, so that every cell has at least two significant digits.
MIN_DURATION_IN_SECONDS = 0.1
MIN_SECONDS_FOR_ONE_DECIMAL = 3
MIN_SCORE_FOR_ONE_DECIMAL = 5


def read_rows(*patterns):
    """Return the rows of the result files whose names, without `.json`, match the glob `patterns`."""
    paths = [path for pattern in patterns for path in sorted(RESULTS_DIRECTORY.glob(f"{pattern}.json"))]
    return [row for path in paths for row in json.loads(path.read_text())["rows"]]


def format_table(header, rows):
    """Return a Markdown table, given its column titles and an iterable of rows of cells."""
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, cells))} |\n" for cells in lines)


def format_result_table(name, columns):
    """Return a table with one line per row of the result file `name`.

    Args:
        name: The result file, without `.json`.
        columns: For each column's title, a format string over a row's keys. `{dataset}` gives the dataset's title.
    """
    lines = []
    for row in read_rows(name):
        values = row | {"dataset": DATASET_TITLES.get(row.get("dataset"))}
        lines.append([template.format(**values) for template in columns.values()])
    return format_table(list(columns), lines)


def format_mean(values, decimals=1):
    """Return the mean of `values`, followed by their standard deviation if there are several."""
    text = f"{fmean(values):,.{decimals}f}"
    if len(values) > 1:
        text += f" ± {stdev(values):.{decimals}f}"
    return text


def format_duration(durations):
    """Return the mean and standard deviation of `durations`, which are in seconds, with a suitable unit."""
    mean_seconds = fmean(durations)
    if mean_seconds < MIN_DURATION_IN_SECONDS:
        return f"{format_mean([1000 * seconds for seconds in durations])} ms"
    decimals = 2 if mean_seconds < MIN_SECONDS_FOR_ONE_DECIMAL else 1
    return f"{format_mean(durations, decimals)} s"


def format_claim_scores(row):
    """Return the two scores that a claim compares, and the noise margin of their difference."""
    decimals = 2 if row["higher"] < MIN_SCORE_FOR_ONE_DECIMAL else 1
    return f"{row['higher']:.{decimals}f} against {row['lower']:.{decimals}f}, ± {row['margin']:.{decimals}f}"


def compute_error_ratio(row):
    return (100 - row["twinview_accuracy"]) / (100 - row["baseline_accuracy"])


def compute_speedup(row):
    return fmean(row["baseline_seconds"]) / fmean(row["twinview_seconds"])


def format_machines():
    names_by_machine = defaultdict(list)
    for path in sorted(RESULTS_DIRECTORY.glob("*.json")):
        names_by_machine[json.loads(path.read_text())["machine"]].append(f"`{path.stem}`")
    default_machine = max(names_by_machine, key=lambda machine: len(names_by_machine[machine]))
    del names_by_machine[default_machine]
    lines = [(machine, ", ".join(names)) for machine, names in names_by_machine.items()]
    return format_table(["Machine", "Result files"], [*lines, (default_machine, "All others")])


def format_headline():
    error_ratios = [read_rows(f"adapt-{name}")[1]["error_ratio"] for name in ADAPT_DATASETS]
    picked_error_ratio = geometric_mean(map(compute_error_ratio, read_rows("estimates-few_labels")))
    shortest_run, _, _, lightly_resnet = read_rows("time_to_accuracy")
    pretrained, adapted, supervised = read_rows("semi_supervised")
    speedups = [compute_speedup(row) for row in read_rows("throughput-epoch")]
    items = (
        f"With 4 labels per class, `adapt` makes **{geometric_mean(error_ratios):.2f} times as many errors** as a "
        "frozen DINOv2-S with scikit-learn's logistic regression, in the time that DINOv2-S takes to embed the images. "
        f"That is the geometric mean of five datasets, which range from {min(error_ratios):.2f} to "
        f"{max(error_ratios):.2f}. When `pick` chooses which of up to 1,000 images to label, the ratio is "
        f"{picked_error_ratio:.2f}.",
        f"From scratch, `pretrain` reaches a linear-probe accuracy of **{fmean(shortest_run['top1']):.1f}% on CIFAR-10 "
        f"in {fmean(shortest_run['seconds']):.1f} s**, and **{pretrained['linear_top1']:.1f}% in 10 minutes**. A tuned "
        f"ResNet-18 in the lightly library reaches {fmean(lightly_resnet['top1']):.1f}% in "
        f"{fmean(lightly_resnet['seconds']):.0f} s.",
        f"With 1% of CIFAR-10's labels, a classifier reaches {adapted['one_percent_top1']:.1f}% after `adapt` and "
        f"{pretrained['one_percent_top1']:.1f}% after `pretrain`. Supervised training on those labels alone reaches "
        f"{supervised['one_percent_top1']:.1f}%.",
        f"twinview trains the same ResNet-18 {min(speedups):.1f} to {max(speedups):.1f} times as fast as the lightly "
        "library.",
    )
    return "".join(f"- {item}\n" for item in items)


def format_adapt_table():
    lines = []
    for name in ADAPT_DATASETS:
        frozen, adapted = read_rows(f"adapt-{name}")
        dataset_title = f"{DATASET_TITLES[name]}, {frozen['image_count']:,}"
        lines.append([dataset_title, "Frozen DINOv2-S", f"{frozen['seconds']:.0f}", *frozen["accuracies"], ""])
        model_title = f"`adapt` on {adapted['image_count']:,} at {adapted['image_size']} px"
        accuracies = map(format_mean, adapted["accuracies"])
        lines.append(["", model_title, f"{adapted['seconds']:.0f}", *accuracies, f"{adapted['error_ratio']:.2f}"])
    header = ["Dataset, images", "Model", "Seconds", "1 label per class", "4", "10", "40", "All", "Error ratio at 4"]
    return format_table(header, lines)


def format_few_labels_table():
    lines = []
    for row in read_rows("estimates-few_labels"):
        accuracies = [f"{row[f'{name}_accuracy']:.1f}" for name in ("baseline", "baseline_tenfold", "twinview")]
        error_ratio = f"{compute_error_ratio(row):.2f}"
        lines.append([DATASET_TITLES[row["dataset"]], row["label_count"], *accuracies, error_ratio])
    header = ["Dataset", "Labels", "Frozen DINOv2-S", "The same, with 10 times the labels", "twinview", "Error ratio"]
    return format_table(header, lines)


def format_coverage_table():
    rows = read_rows("estimates-coverage")
    lines = []
    for name in COVERAGE_DATASETS:
        row_by_sampler = {row["sampler"]: row for row in rows if row["dataset"] == name}
        cells = [DATASET_TITLES[name]]
        for metric in ("top1", "mean_per_class", "recall"):
            coverages = [row[f"{metric}_coverage"] for row in row_by_sampler.values()]
            cells.append(f"{fmean(coverages):.0f}%, {min(coverages):.0f}%")
        for metric in ("top1", "mean_per_class"):
            cells.append(", ".join(f"{row_by_sampler[sampler][f'{metric}_width']:.0f}" for sampler in WIDTH_SAMPLERS))
        calibration_errors = [row["calibration_error"] for row in row_by_sampler.values()]
        cells.append(f"{fmean(calibration_errors):.2f}, {max(calibration_errors):.2f}")
        lines.append(cells)
    coverage_titles = ["Coverage: top-1", "Coverage: balanced", "Coverage: recall"]
    return format_table(["Dataset", *coverage_titles, "Width: top-1", "Width: balanced", "Calibration error"], lines)


def format_rare_class_table():
    cells_by_dataset = defaultdict(list)
    for row in read_rows("estimates-rare_class"):
        cells_by_dataset[row["dataset"]].append(f"{row['rare_recall']:.0f} ({row['accuracy']:.0f})")
    lines = ([DATASET_TITLES[name], *cells] for name, cells in cells_by_dataset.items())
    return format_table(["Dataset", "10 labels of each other class", "40", "160"], lines)


def format_out_of_distribution_table():
    columns = {
        "Dataset": "{dataset}",
        "In-distribution images flagged": "{in_distribution_flagged:.1f}%",
        "Out-of-distribution images flagged": "{out_of_distribution_flagged:.0f}%",
    }
    return format_result_table("downstream_tasks-classification", columns)


def format_anomaly_detection_table():
    columns = {
        "Dataset": "{dataset}",
        "Fitted on": "{fit_set}",
        "Test images (defective)": "{test_image_count} ({test_defect_count})",
        "AUROC": "{auroc:.1f}",
        "False-positive rate": "{false_positive_rate:.1f}%",
        "Recall": "{recall:.0f}%",
    }
    return format_result_table("anomalies-detection", columns)


def format_anomalib_table():
    twinview_aurocs = {(row["dataset"], row["fit_set"]): row["auroc"] for row in read_rows("anomalies-detection")}

    def format_row(row, model_title, auroc):
        return (
            DATASET_TITLES[row["dataset"]],
            model_title,
            row["fit_image_count"],
            f"{auroc:.1f}",
            f"{row['fit_seconds']['cpu']:.0f} s",
            f"{row['scoring_seconds_per_image']['cpu']:.2f} s",
        )

    peer_rows = read_rows("anomalies-anomaly_dino", "anomalies-patchcore")
    lines = []
    for row in read_rows("anomalies-speed"):
        lines.append(format_row(row, "twinview", twinview_aurocs[row["dataset"], "pool"]))
        lines += [
            format_row(peer_row, ANOMALIB_MODEL_TITLES[peer_row["model"]], peer_row["auroc"])
            for peer_row in peer_rows
            if peer_row["dataset"] == row["dataset"]
        ]
    return format_table(("Dataset", "Model", "Images fitted on", "AUROC", "Fit", "Scoring, per image"), lines)


def format_anomaly_scaling_table():
    lines = [
        (f"{row['image_count']:,}", f"{row['fit_seconds']['cpu']:.0f} s", f"{row['peak_memory_bytes'] / 1e9:.2f} GB")
        for row in read_rows("anomalies-scaling")
    ]
    return format_table(("Images", "Fit", "Peak memory"), lines)


def format_anomaly_photos_table():
    columns = {"Dataset": "{dataset}", "Fits an anomaly model": "{uses_patches}", "Time to decide": "{seconds:.1f} s"}
    return format_result_table("anomalies-photos", columns)


def format_anomaly_localization_table():
    columns = {
        "Defective images": "{defect_count}",
        "Peak on the mask": "{peak_on_mask:.0f}%",
        "Peak within half a patch of it": "{peak_within_half_patch:.0f}%",
    }
    return format_result_table("anomalies-localization", columns)


def format_defect_classification_table():
    def format_row(dataset_name):
        baseline, *runs = [row for row in read_rows("anomalies-labels") if row["dataset"] == dataset_name]
        return (
            DATASET_TITLES[dataset_name],
            format_mean([run["picked_defect_count"] for run in runs]),
            format_mean([run["balanced_error"] for run in runs]),
            f"{baseline['balanced_error']:.1f}",
            format_mean([run["defect_probability_calibration_error"] for run in runs], decimals=2),
            format_mean([run["defect_image_calibration_error"] for run in runs], decimals=2),
            format_mean([run["threshold_recall"] for run in runs], decimals=0),
            format_mean([run["threshold_false_positive_rate"] for run in runs], decimals=0),
        )

    header = (
        "Dataset",
        "Defects among the 40",
        "Balanced error (%)",
        "Baseline's (%)",
        "Calibration error of p(defective)",
        "On defective images only",
        "Recall at the threshold (%)",
        "False-positive rate (%)",
    )
    dataset_names = dict.fromkeys(row["dataset"] for row in read_rows("anomalies-labels"))
    return format_table(header, map(format_row, dataset_names))


def format_clustering_table():
    columns = {
        "Dataset": "{dataset}",
        "k-means on frozen DINOv2-S": "{baseline_accuracy:.1f}",
        "`cluster`": "{twinview_accuracy:.1f}",
        "Classes": "{class_count}",
        "Clusters chosen without `--count`": "{selected_cluster_count}",
    }
    return format_result_table("downstream_tasks-clustering", columns)


def format_audit_table():
    columns = {
        "Dataset": "{dataset}",
        "Tool": "{tool}",
        "Label errors": "{label_average_precision:.2f}",
        "Outliers": "{outlier_average_precision:.2f}",
    }
    return format_result_table("downstream_tasks-audit", columns)


def format_duplicates_table():
    columns = {"Dataset": "{dataset}", "Precision": "{precision:.3f}", "Recall": "{recall:.3f}"}
    return format_result_table("duplicates", columns)


def format_time_to_accuracy_table():
    rows = read_rows("time_to_accuracy")
    lines = ([row["method"], format_duration(row["seconds"]), format_mean(row["top1"])] for row in rows)
    return format_table(["Method", "Time", "Linear top-1"], lines)


def format_semi_supervised_table():
    lines = []
    for row in read_rows("semi_supervised"):
        linear_top1 = "" if row["linear_top1"] is None else f"{row['linear_top1']:.1f}"
        lines.append([row["pipeline"], f"{row['seconds']:.0f} s", f"{row['one_percent_top1']:.1f}", linear_top1])
    return format_table(["Pipeline", "Time", "Top-1 with 1% of the labels", "Linear top-1 with all labels"], lines)


def format_ablations_table():
    lines = ([row["change"], format_mean(row["top1"])] for row in read_rows("ablations-recipe"))
    return format_table(["Change", "Linear top-1"], lines)


def format_progressive_resizing_table():
    lines = (
        [DATASET_TITLES[row["dataset"]], format_mean(row["fixed_size_top1"]), format_mean(row["progressive_top1"])]
        for row in read_rows("ablations-progressive_resizing")
    )
    return format_table(["Dataset", "Fixed view size", "Progressive resizing"], lines)


def format_throughput_table():
    lines = []
    for row in read_rows("throughput-*", "loss_speed", "inference_speed-*", "sources-*"):
        if "baseline" in row:
            durations = [format_duration(row[key]) for key in ("baseline_seconds", "twinview_seconds")]
            lines.append([row["task"], row["baseline"], *durations, f"{compute_speedup(row):.1f}x"])
    return format_table(["Task", "Baseline", "Baseline's time", "twinview's time", "Speedup"], lines)


def format_metrics_table():
    rows = [row for row in read_rows("loss_speed") if "metric" in row]
    lines = ([f"`{row['metric']}`", format_duration(row["seconds"]), f"{row['megabytes']:.0f} MB"] for row in rows)
    return format_table(["Metric", "Time", "Additional peak memory"], lines)


def format_commands_table():
    cells_by_command = defaultdict(list)
    for row in read_rows("commands-small", "commands-large"):
        for cache_state in ("cold", "cached"):
            cell = f"{row[f'{cache_state}_seconds']:.1f} ({row[f'{cache_state}_function_seconds']:.1f})"
            cells_by_command[row["command"]].append(cell)
    header = ["Command", "1,000 photos, cold", "Cached", "100,000 small images, cold", "Cached"]
    return format_table(header, ([f"`{command}`", *cells] for command, cells in cells_by_command.items()))


def format_diagnostics_table():
    lines = (
        [DATASET_TITLES[row["dataset"]], row["configuration"], ", ".join(f"`{name}`" for name in row["findings"])]
        for row in read_rows("diagnostics")
    )
    return format_table(["Dataset", "Configuration", "Findings"], lines)


def format_mutation_tests_table():
    columns = {"Component": "{component}", "Mutation": "{mutation}", "First failing test": "`{caught_by}`"}
    return format_result_table("mutation_tests", columns)


def format_claims_table():
    row_by_claim = {row["claim"]: row for row in read_rows("studies-*") if "claim" in row}
    lines = []
    for claim, published_result in PUBLISHED_RESULTS.items():
        row = row_by_claim[claim]
        lines.append([claim, published_result, format_claim_scores(row), row["outcome"].capitalize()])
    return format_table(["Claim", "Published", "Replication", "Outcome"], lines)


def format_longer_runs_table():
    # "h beats z" is a by-product of the head arms. It already holds in the shorter runs.
    rows = [row for row in read_rows("extended_ablations-long_*") if row.get("claim") not in (None, "h beats z")]
    lines = ([row["claim"], format_claim_scores(row), row["outcome"].capitalize()] for row in rows)
    return format_table(["Claim", "At 4,000 steps", "Outcome"], lines)


def format_lightly_replication_table():
    rows = read_rows("extended_ablations-in_lightly")
    lines = ([row["claim"], format_mean(row["higher"]), format_mean(row["lower"])] for row in rows)
    return format_table(["Claim", "Should be higher", "Should be lower"], lines)


def format_batch_sizes_table():
    rows = [row for row in read_rows("studies-batch*") if "top1" in row]
    lines = ([row["value"], f"{row['steps']:,}", f"{row['top1']:.1f}"] for row in rows)
    return format_table(["Batch size", "Steps", "Linear top-1"], lines)


def format_tasks_table():
    (baseline,) = read_rows("tasks-baseline")
    errors = f"{baseline['mean_absolute_error']:.3f} ({baseline['rounded_mean_absolute_error']:.3f} if rounded)"
    lines = [["scikit-learn", "random", f"{baseline['mean_average_precision']:.1f}", errors, "", "", ""]]
    for row in read_rows("tasks-twinview"):
        lines.append(
            [
                "twinview" if row["uses_unlabeled"] else "twinview, `--unlabeled none`",
                row["sampler"],
                f"{row['mean_average_precision']:.1f}",
                f"{row['mean_absolute_error']:.3f}",
                f"{row['calibration_error']:.2f}",
                f"{row['interval_coverage']:.0f}%",
                f"{row['tag_estimate_coverage']:.0f}%, {row['value_estimate_coverage']:.0f}%",
            ]
        )
    header = ["Model", "40 labels", "mAP", "Mean absolute error", "Calibration error"]
    return format_table([*header, "Coverage: values", "Coverage: estimates"], lines)


def format_task_audit_table():
    keys = ("precision", "top_20_precision", "recall", "correct_suggestions")
    lines = []
    for task in ("multi-label", "regression"):
        rows = [row for row in read_rows("task_checks-audit") if row["task"] == task]
        lines.append([task, *(format_mean([row[key] for row in rows], 0) for key in keys)])
    return format_table(["Task", "Precision", "Precision of the top 20", "Recall", "Correct suggestions"], lines)


def format_task_distill_table():
    columns = {
        "mAP": ("mean_average_precision", "{:.1f}%"),
        "Calibration error": ("calibration_error", "{:.3f}"),
        "Mean absolute error": ("mean_absolute_error", "{:.2f}"),
        "Interval coverage": ("coverage", "{:.1f}%"),
        "Interval width": ("interval_width", "{:.2f}"),
    }
    lines = (
        [row["task"], row["model"], *(text.format(row[key]) if key in row else "-" for key, text in columns.values())]
        for row in read_rows("task_checks-distill")
    )
    return format_table(["Task", "Model", *columns], lines)


def format_box_audit_table():
    columns = {
        "Seed": "{seed}",
        "Boxes": "{boxes:,}",
        "Injected errors": "{errors}",
        "Recall": "{recall:.2f}",
        "Precision": "{precision:.2f}",
        "Average precision": "{average_precision:.3f}",
        "Baseline": "{baseline_average_precision:.3f}",
    }
    return format_result_table("box_audit-label_errors", columns)


def format_scale_table():
    *rows, resumed = read_rows("scale-shards")
    lines = [
        [
            f"{row['images']:,}",
            row["processes"],
            f"{row['seconds']:.1f}",
            f"{row['images'] / row['seconds']:,.0f}",
            f"{row['process_memory_gb']:.2f} / {row['total_memory_gb']:.2f}",
        ]
        for row in rows
    ]
    return format_table(
        ["Images", "Processes", "Seconds", "Images per second", "Peak GB: one process / all"], lines
    ) + (
        f"\nTwo processes were killed after {resumed['parts_before_kill']} of {resumed['parts']} parts. "
        f"The rerun repeated {resumed['parts_computed_twice']}.\n"
    )


def format_latency_table():
    columns = {"Network (ms)": "{network_ms:.2f}", "Array (ms)": "{array_ms:.2f}", "JPEG bytes (ms)": "{jpeg_ms:.2f}"}
    return format_result_table("scale-latency", {"Model": "{model}", **columns})


# The keys are the names in the pages' markers.
TABLE_FORMATTERS = {
    "ablations": format_ablations_table,
    "adapt": format_adapt_table,
    "anomalib": format_anomalib_table,
    "anomaly_detection": format_anomaly_detection_table,
    "anomaly_localization": format_anomaly_localization_table,
    "anomaly_photos": format_anomaly_photos_table,
    "anomaly_scaling": format_anomaly_scaling_table,
    "audit": format_audit_table,
    "batches": format_batch_sizes_table,
    "box_audit": format_box_audit_table,
    "claims": format_claims_table,
    "clustering": format_clustering_table,
    "commands": format_commands_table,
    "coverage": format_coverage_table,
    "defect_classification": format_defect_classification_table,
    "diagnostics": format_diagnostics_table,
    "duplicates": format_duplicates_table,
    "few_labels": format_few_labels_table,
    "headline": format_headline,
    "in_lightly": format_lightly_replication_table,
    "latency": format_latency_table,
    "longer": format_longer_runs_table,
    "machines": format_machines,
    "metrics": format_metrics_table,
    "mutation_tests": format_mutation_tests_table,
    "out_of_distribution": format_out_of_distribution_table,
    "progressive_resizing": format_progressive_resizing_table,
    "rare_class": format_rare_class_table,
    "scale": format_scale_table,
    "semi_supervised": format_semi_supervised_table,
    "task_audit": format_task_audit_table,
    "task_distill": format_task_distill_table,
    "tasks": format_tasks_table,
    "throughput": format_throughput_table,
    "time_to_accuracy": format_time_to_accuracy_table,
}


def fill_tables(page_path):
    """Return the text of the Markdown page at `page_path`, with every marked table regenerated."""

    def fill_table(match):
        return match["start"] + TABLE_FORMATTERS[match["name"]]() + match["end"]

    return TABLE_PATTERN.sub(fill_table, page_path.read_text(encoding="utf-8"))


def main():
    for page_path in (PROJECT_DIRECTORY / "README.md", *PROJECT_DIRECTORY.glob("docs/**/*.md")):
        page_path.write_text(fill_tables(page_path), encoding="utf-8")


if __name__ == "__main__":
    main()
