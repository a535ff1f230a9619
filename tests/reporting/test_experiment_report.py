import pytest

from twinview.reporting.experiment_report import write_experiment_report
from twinview.utils.output_file import OutputFile


@pytest.fixture
def report_html(tmp_path):
    write_experiment_report(
        OutputFile(tmp_path / "study.html"),
        title="Temperature study",
        description="Varies the temperature.",
        image_count=1200,
        encoder="resnet18",
        step_count=50,
        seed_count=2,
        is_balanced=False,
        conclusions=[],
        charts=[],
        table=[["arm", "loss"], ["<b>0.1", "2.5"]],
    )
    return (tmp_path / "study.html").read_text("utf-8")


def test_experiment_report_renders_the_table_as_escaped_text(report_html):
    assert "<tr><th>arm</th><th>loss</th></tr>" in report_html
    assert "<tr><td>&lt;b&gt;0.1</td><td>2.5</td></tr>" in report_html


def test_experiment_report_explains_the_absence_of_conclusions(report_html):
    assert "no labels" in report_html
