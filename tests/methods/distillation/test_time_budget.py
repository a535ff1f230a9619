import time

import pytest

from twinview.methods.distillation.time_budget import TimeBudget


@pytest.mark.parametrize(("overrides", "expected_seconds"), [({}, 300), ({"time": 40}, 40)])
def test_time_budget_takes_explicit_or_default_time(overrides, expected_seconds):
    assert TimeBudget.from_overrides(overrides).total_seconds == expected_seconds


@pytest.mark.parametrize("overrides", [{"steps": 5}, {"epochs": 1}])
def test_time_budget_is_absent_for_fixed_length(overrides):
    assert TimeBudget.from_overrides(overrides) is None


def test_compute_training_seconds_subtracts_elapsed_time_and_student_passes():
    budget = TimeBudget(200, start_time=time.perf_counter() - 50)
    assert budget.compute_training_seconds(0.01, image_count=1000) == pytest.approx(112, abs=2)


def test_compute_training_seconds_keeps_minimum_after_overrun():
    budget = TimeBudget(200, start_time=time.perf_counter() - 500)
    assert budget.compute_training_seconds(0, image_count=1000) == pytest.approx(20)
