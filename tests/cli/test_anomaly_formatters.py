import pytest

from twinview.cli.formatters.curation import format_anomalies_result
from twinview.cli.formatters.training import format_distillation_summary

MODEL_SUMMARY = {"name": "runs/teacher", "parameters": 1e6, "image_size": 280, "images_per_second": 10}


def test_format_anomalies_result_lists_only_anomalous_images():
    result = {
        "images": 200,
        "anomalous_images": 1,
        "threshold": 3.0,
        "false_positive_rate": 0.005,
        "detector_source": "data",
        "highest": [
            {"path": "bad.png", "anomaly_score": 9.0, "is_anomalous": True},
            {"path": "good.png", "anomaly_score": 2.0, "is_anomalous": False},
        ],
        "heatmaps": "maps",
        "out": "scores.csv",
    }
    text = "\n".join(format_anomalies_result(result))
    assert text.startswith("  9.00  bad.png\nAnomalous: 1 of 200 images (0.5%). About 0.5% of normal images")
    assert "is not saved" in text


@pytest.mark.parametrize(
    ("status", "recall", "expected_text", "expected_run"),
    [
        ("kept", 96.0, "finds 96% of the 25 held-out images", "runs/student"),
        ("too_few_positives", None, "19 are needed. Do not deploy it", "runs/teacher"),
        ("too_many_false_positives", 96.0, "(5% allowed). Do not deploy it", "runs/teacher"),
    ],
)
def test_format_distillation_summary_exports_student_only_if_it_keeps_recall(
    status, recall, expected_text, expected_run
):
    comparison = {
        "teacher": MODEL_SUMMARY | {"input_shape": [224, 336]},
        "student": MODEL_SUMMARY,
        "precision": "fp32",
        "cosine": None,
        "drops_anomaly_detector": True,
        "is_deployable": status == "kept",
        "recall": {
            "positive_class": "defect",
            "positive_images": 25,
            "min_positive_images": 19,
            "recall": recall,
            "false_positive_rate": 2.0,
            "max_false_positive_rate": 5.0,
            "status": status,
        },
    }
    text = "\n".join(format_distillation_summary({"run": "runs/student", "student": comparison}))
    assert expected_text in text
    assert "336 x 224 px" in text
    assert "no anomaly score" in text
    assert f"Next: twinview export {expected_run} " in text
