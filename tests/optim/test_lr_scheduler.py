from functools import partial

import pytest
import torch
from torch.optim.lr_scheduler import CosineAnnealingLR, MultiStepLR

from twinview.config.presets import PRETRAINING_PRESETS
from twinview.config.recipe import Recipe
from twinview.optim.lr_scheduler import TrainingSchedule


def compute_learning_rates(recipe, steps_per_epoch):
    schedule = TrainingSchedule.from_recipe(recipe, recipe.batch_size, steps_per_epoch, step_seconds=1)
    return [schedule.get_learning_rate(recipe, step) for step in range(schedule.steps)]


def test_schedule_matches_simclr_paper():
    learning_rates = compute_learning_rates(Recipe(**PRETRAINING_PRESETS["simclr-imagenet"]), steps_per_epoch=10)
    assert len(learning_rates) == 1000
    assert [learning_rates[step] for step in (0, 50, 100, 550)] == pytest.approx([0, 2.4, 4.8, 2.4])
    assert learning_rates[-1] < 1e-4


def test_schedule_applies_square_root_scaling():
    recipe = Recipe(lr=0.075, lr_scaling="sqrt", batch_size=4096, steps=5)
    assert max(compute_learning_rates(recipe, steps_per_epoch=1)) == pytest.approx(4.8)


@pytest.mark.parametrize(
    ("preset", "create_torch_scheduler"),
    [
        ("stl10-tutorial", partial(CosineAnnealingLR, T_max=500, eta_min=5e-4 / 50)),
        ("wang-liu", partial(MultiStepLR, milestones=[160, 190], gamma=0.1)),
    ],
)
def test_per_epoch_schedule_matches_torch_scheduler(preset, create_torch_scheduler):
    steps_per_epoch = 3
    recipe = Recipe(**PRETRAINING_PRESETS[preset])
    optimizer = torch.optim.SGD([torch.zeros(1)], recipe.lr)
    torch_scheduler = create_torch_scheduler(optimizer)
    expected = []
    for _ in range(int(recipe.epochs)):
        expected += torch_scheduler.get_last_lr() * steps_per_epoch
        optimizer.step()
        torch_scheduler.step()
    assert compute_learning_rates(recipe, steps_per_epoch) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("early_step_seconds", "late_step_seconds"),
    [(0.03, 0.03), (0.4, 0.4), (0.1, 0.2)],
    ids=["faster than estimated", "slower than estimated", "slows down"],
)
def test_fit_time_budget_completes_decay_on_time(early_step_seconds, late_step_seconds):
    recipe = Recipe(time=60, schedule="trapezoid", warmup_share=0.05, lr=1)
    schedule = TrainingSchedule.from_recipe(recipe, recipe.batch_size, 100, step_seconds=0.1)
    step = 0
    elapsed_seconds = 0
    while step < schedule.steps:
        learning_rate = schedule.get_learning_rate(recipe, step)
        step_seconds = early_step_seconds if elapsed_seconds < 30 else late_step_seconds
        elapsed_seconds += step_seconds
        step += 1
        if step % schedule.log_interval_steps == 0:
            schedule = schedule.fit_time_budget(60, step, elapsed_seconds, step_seconds)
    assert 57 < elapsed_seconds < 61
    assert 0 < learning_rate < 0.02


@pytest.mark.parametrize(
    ("step", "step_seconds", "expected_warmup_steps"),
    [(5, 10, 10), (5, 0.1, 1000), (200, 0.1, 200)],
    ids=["shorter run", "longer run", "warmup has ended"],
)
def test_fit_time_budget_rescales_unfinished_warmup(step, step_seconds, expected_warmup_steps):
    schedule = TrainingSchedule.from_recipe(Recipe(time=1000, warmup_share=0.1), 8, 10, step_seconds=1)
    revised = schedule.fit_time_budget(1000, step, step * step_seconds, step_seconds)
    assert revised.warmup_steps == pytest.approx(expected_warmup_steps, rel=0.05)
