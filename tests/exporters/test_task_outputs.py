import json

import numpy as np
import pytest
from helpers.exports import run_usage_code
from helpers.task_models import create_task_project, write_zip_archive

import twinview
from twinview import TwinviewError
from twinview.exporters.task_code import TASK_CODE

# One traced format, and one that holds only weights.
each_format = pytest.mark.parametrize("export_format", ["onnx", "timm"])


@pytest.fixture
def export_task(pretrained_run_directory, tmp_path):
    """A function that returns an export's result, its variables for one file, and what `predict` gives for that."""

    def export_task(task, export_format):
        project = create_task_project(task, pretrained_run_directory)
        archive_path = write_zip_archive(tmp_path / "images.zip", project.test_rows[:4])
        result = twinview.export(project.model_directory, tmp_path / "model", export_format, data=archive_path)
        path = project.test_rows[3]["path"]
        code = result["load_with"].replace("\n# ", "\n")  # Without a local file, the example is commented out.
        return result, run_usage_code({"load_with": code}, path), twinview.predict(project.model_directory, [path])

    return export_task


@each_format
def test_export_predicts_tags_as_predict_does(export_task, export_format, capsys):
    result, variables, expected = export_task("multi-label", export_format)
    np.testing.assert_allclose(variables["probabilities"], expected["probabilities"], atol=0.01)
    assert capsys.readouterr().out == "['across', 'down']\n"
    assert (result["task"], result["files_checked"], result["labels_changed"]) == ("multi-label", 4, 0)


@each_format
def test_export_predicts_interval_as_predict_does(export_task, export_format):
    result, variables, expected = export_task("regression", export_format)
    actual = [variables[name] for name in ("value", "lower", "upper")]
    np.testing.assert_allclose(actual, [expected[name] for name in ("values", "lower", "upper")], rtol=0.01)
    assert result["value_error"] < 1
    assert json.loads(json.dumps(result))["value_mapping"]["interval_radius"] > 0


def test_export_with_wrong_interval_is_not_written(export_task, tmp_path, monkeypatch):
    faulty_code = TASK_CODE["regression"]._replace(format_decoding=lambda _: ["value = lower = upper = head_output[0]"])
    monkeypatch.setitem(TASK_CODE, "regression", faulty_code)
    with pytest.raises(TwinviewError, match="value contradicts its other outputs for 4 of 4 files"):
        export_task("regression", "timm")
    assert not (tmp_path / "model").exists()
