from pathlib import Path

import pytest

import twinview
from twinview.commands import demo as demo_module


@pytest.fixture(scope="module", autouse=True)
def train_for_fixed_step_count():
    """Replace the time budget by a step count, so that the result does not depend on the machine's speed.

    The encoder has half its width, because the probes' time is quadratic in the number of features.
    """

    def pretrain_for_steps(*arguments, time, **settings):
        return twinview.pretrain(*arguments, steps=50, width=0.5, **settings)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(demo_module, "pretrain", pretrain_for_steps)
        yield


@pytest.fixture(scope="module")
def demo_result(tmp_path_factory):
    return twinview.demo(tmp_path_factory.mktemp("demo"))


def test_demo_encoder_beats_raw_pixels_with_one_label_per_class(demo_result):
    accuracies = {model["name"]: model["few_labels"][0]["top1"] for model in demo_result["models"]}
    assert accuracies["twinview"] > accuracies["raw pixels"] + 10


def test_demo_writes_views_and_report(demo_result):
    assert [Path(path).name for path in demo_result["pictures"] if Path(path).exists()] == ["views.png", "report.html"]


def test_demo_rerun_keeps_edited_views(demo_result, monkeypatch):
    monkeypatch.setattr(demo_module, "compare_candidates", lambda *_, seed: {})
    views_path = Path(demo_result["pictures"][0])
    views_path.write_bytes(b"annotated")
    twinview.demo(views_path.parent)
    assert views_path.read_bytes() == b"annotated"
