"""The HTML report of an experiment that `study` has run."""

from collections.abc import Iterable, Sequence

from twinview.reporting.charts import Chart
from twinview.reporting.html import write_html
from twinview.utils.output_file import OutputFile


def write_experiment_report(
    output: OutputFile,
    *,
    title: str,
    description: str,
    image_count: int,
    encoder: str | None,
    step_count: int,
    seed_count: int,
    is_balanced: bool,
    conclusions: Sequence[str],
    charts: Iterable[Chart],
    table: Sequence[Sequence[str]],
) -> None:
    """Write an experiment's conclusions, charts and results table as one page.

    Args:
        output: The HTML file to write.
        title: The page's heading.
        description: What the experiment varies.
        image_count: The number of images that it used.
        encoder: The backbone's name, if the conditions share a base recipe.
        step_count: The training steps of each condition, or 0 if they have no common length.
        seed_count: The number of runs of each condition.
        is_balanced: Whether the accuracies are means over classes.
        conclusions: One sentence for each hypothesis. It is empty if the dataset has no labels.
        charts: The rendered charts.
        table: The header row, then one row for each condition.

    Raises:
        TwinviewError: If `output` cannot be written.
    """
    write_html(
        "experiment_report.html",
        output,
        title=title,
        description=description,
        image_count=image_count,
        encoder=encoder,
        step_count=step_count,
        seed_count=seed_count,
        is_balanced=is_balanced,
        conclusions=conclusions,
        charts=charts,
        table=table,
    )
