import pytest
from helpers.study_rows import create_arm_row

from twinview.experiments.temperature_selection import recommend_temperature


@pytest.mark.parametrize(("correct_count", "expected"), [(1230, None), (1400, 0.5)])
def test_recommend_temperature_requires_gain_beyond_noise(correct_count, expected):
    correct_counts = {0.05: 900, 0.2: 1200, 0.5: correct_count}
    rows = [create_arm_row("ordinary", [count]) | {"value": value} for value, count in correct_counts.items()]
    assert recommend_temperature(rows, 0.18, split=None).temperature == expected


@pytest.mark.parametrize(("uniformities", "expected"), [([3.8, 3.6, 2.9], 0.2), ([2.01, 2.0, 1.98], None)])
def test_recommend_temperature_without_labels_requires_falling_uniformity(uniformities, expected):
    rows = [
        {"series": "ordinary", "value": temperature, "uniformity": uniformity, "seeds": 1}
        for temperature, uniformity in zip((0.05, 0.2, 1.0), uniformities, strict=True)
    ]
    assert recommend_temperature(rows, 0.18, split=None).temperature == expected
