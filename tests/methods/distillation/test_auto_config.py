import pytest
from helpers.encoders import create_encoder
from helpers.local_timm_models import write_local_timm_model

import twinview
from twinview.data.factory import load_dataset
from twinview.data.statistics import DatasetStatistics, compute_dataset_statistics
from twinview.methods.distillation.auto_config import select_invariant_augmentations, select_pretrained_student
from twinview.methods.invariance import InvarianceProbe
from twinview.models import pretrained
from twinview.models.config import AnomalyConfig
from twinview.training import profiling


@pytest.fixture(scope="module")
def resnet_name(tmp_path_factory):
    return write_local_timm_model(tmp_path_factory.mktemp("resnet"), "test_resnet")


@pytest.fixture(scope="module")
def statistics(labeled_directory):
    return compute_dataset_statistics(load_dataset(labeled_directory))


@pytest.fixture(autouse=True)
def offer_pretrained_student(resnet_name, monkeypatch):
    monkeypatch.setattr(pretrained, "MOBILENETV4_SMALL", resnet_name)
    monkeypatch.setattr(pretrained, "has_pretrained_weights", lambda name: True)
    monkeypatch.setattr(DatasetStatistics, "is_orientation_invariant", False)
    monkeypatch.setattr(profiling, "measure_seconds_per_image", lambda *_: pytest.fail("measured a speed"))


@pytest.mark.parametrize(("teacher_image_size", "expected_image_size"), [(320, 64), (128, None)])
def test_select_pretrained_student_compares_flops_without_budget(
    resnet_name, statistics, teacher_image_size, expected_image_size
):
    teacher = twinview.load(resnet_name, image_size=teacher_image_size)
    student = select_pretrained_student(teacher, statistics, {}, measure_speed=False)
    assert (student.image_size if student else None) == expected_image_size


def test_select_pretrained_student_preserves_training_mode_of_teacher(resnet_name, statistics):
    teacher = twinview.load(resnet_name).train()
    select_pretrained_student(teacher, statistics, {}, measure_speed=False)
    assert teacher.training


def test_select_pretrained_student_uses_requested_encoder_at_any_speed(resnet_name, statistics):
    teacher = twinview.load(resnet_name, image_size=64)
    student = select_pretrained_student(teacher, statistics, {"encoder": resnet_name}, measure_speed=False)
    assert student.model.name == resnet_name


def test_select_pretrained_student_skips_orientation_invariant_images(resnet_name, statistics, monkeypatch):
    monkeypatch.setattr(DatasetStatistics, "is_orientation_invariant", True)
    teacher = twinview.load(resnet_name, image_size=320)
    assert select_pretrained_student(teacher, statistics, {}, measure_speed=False) is None


def test_select_invariant_augmentations_skips_probe_for_anomaly_teacher(statistics, monkeypatch):
    monkeypatch.setattr(InvarianceProbe, "from_dataset", lambda *_: pytest.fail("built the probe"))
    teacher = create_encoder(anomaly=AnomalyConfig(32, 32))
    assert select_invariant_augmentations(teacher, statistics) == {"flip": 0, "turn": 0, "crop_min": 0.95}
