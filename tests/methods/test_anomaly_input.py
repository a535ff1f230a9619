import pytest
from helpers.encoders import create_encoder

from twinview.data.statistics import DatasetStatistics
from twinview.methods.anomaly_input import create_anomaly_config, plan_anomaly_input
from twinview.models.config import AnomalyConfig
from twinview.training import profiling


@pytest.fixture(scope="module")
def model():
    return create_encoder("test_vit", 224)


@pytest.fixture(autouse=True)
def fixed_speed(monkeypatch):
    monkeypatch.setattr(profiling, "measure_seconds_per_image", lambda model, size: 0.1 * (size / 224) ** 2)


def create_statistics(height, width, image_count=300):
    return DatasetStatistics(range(image_count), width, height, 3, [])


@pytest.mark.parametrize(
    ("height", "width", "expected"),
    [
        (1260, 500, AnomalyConfig(448, 176)),
        (64, 64, AnomalyConfig(224, 224)),
        (3000, 4000, AnomalyConfig(1056, 1408, 3, 4)),
        (128, 8192, AnomalyConfig(48, 2912, 1, 7)),
    ],
)
def test_create_anomaly_config_keeps_aspect_ratio(model, height, width, expected):
    assert create_anomaly_config(create_statistics(height, width), model) == expected


def test_create_anomaly_config_uses_square_tiles_for_fixed_size_backbone():
    model = create_encoder("test_vit", 64)
    del model.spec.backbone_arguments["dynamic_img_size"]
    assert create_anomaly_config(create_statistics(64, 192), model, 110) == AnomalyConfig(64, 192, 1, 3)


def test_plan_anomaly_input_spends_time_on_resolution(model):
    plans = [plan_anomaly_input(create_statistics(1260, 500), model, seconds, None) for seconds in (30, 120, 3600)]
    assert plans[0].config.height < 448 < plans[1].config.height < plans[2].config.height
    assert plans[1].image_count * plans[1].seconds_per_image <= 120
    assert plans[2].config == plans[2].max_config


def test_plan_anomaly_input_samples_large_dataset_before_lowering_resolution(model):
    statistics = create_statistics(3000, 4000, image_count=100_000)
    plan = plan_anomaly_input(statistics, model, 120, None)
    assert plan.config == create_anomaly_config(statistics, model)
    assert plan.image_count * plan.seconds_per_image <= 120
