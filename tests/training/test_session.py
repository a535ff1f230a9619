"""The session knows a training method only through the `TrainingMethod` interface."""

import ast
from pathlib import Path

import pytest
from helpers.interruptions import interrupt_training

import twinview
from twinview import TwinviewError
from twinview.checkpoint.run_directory import RunDirectory
from twinview.config.user_config import UserConfig
from twinview.data.factory import load_dataset
from twinview.training.method import ConfigSelection, TrainingMethod
from twinview.training.objectives.custom import CustomObjective
from twinview.training.session import run_training
from twinview.utils.logging import logger

BUILT_IN_METHOD_NAMES = {"pretrain", "adapt", "finetune", "distill"}
METHOD_DEFAULTS = {"encoder": "compact", "width": 0.25, "image_size": 16, "batch_size": 8, "steps": 3, "lr": 0.01}


class AlignmentMethod(TrainingMethod):
    """A method that twinview does not know, which records the calls of its hooks."""

    name = "align"

    def __init__(self, **overrides):
        super().__init__(UserConfig({"precision": "fp32", **overrides}))
        self.hook_calls = []

    def select_config(self, context):
        self.hook_calls.append("select_config")
        return ConfigSelection([METHOD_DEFAULTS, context.explicit_layer], ["Aligning views."])

    def validate_config(self, recipe, context):
        self.hook_calls.append("validate_config")

    def on_train_start(self, session):
        self.hook_calls.append("on_train_start")

    def build_objective(self, session):
        self.hook_calls.append("build_objective")
        return CustomObjective(lambda first, second: (first - second).square().mean())

    def on_train_end(self, session):
        self.hook_calls.append("on_train_end")
        session.model.head[0].weight.data.fill_(7)


@pytest.fixture(scope="module")
def images(labeled_directory):
    return load_dataset(labeled_directory / "test")


@pytest.fixture(scope="module")
def finished_method():
    return AlignmentMethod(lr=0.02)


@pytest.fixture(scope="module")
def finished_run(finished_method, images, tmp_path_factory):
    run = RunDirectory(tmp_path_factory.mktemp("run"))
    run_training(finished_method, images, run.path, "cpu")
    return run


def test_run_training_logs_config_reasons_before_on_train_start(images, tmp_path, monkeypatch):
    method = AlignmentMethod(steps=1)
    monkeypatch.setattr(logger, "info", method.hook_calls.append)
    run_training(method, images, tmp_path, "cpu")
    assert method.hook_calls.index("Aligning views.") < method.hook_calls.index("on_train_start")


def test_run_training_calls_hooks_in_order(finished_method, finished_run):
    expected_calls = ["select_config", "validate_config", "on_train_start", "build_objective", "on_train_end"]
    assert finished_method.hook_calls == expected_calls


def test_run_training_resolves_layers_of_method(finished_run):
    recipe = finished_run.read_metadata().recipe
    assert (recipe.steps, recipe.lr) == (3, 0.02)


def test_run_training_saves_method_name_and_user_overrides(finished_run):
    metadata = finished_run.read_metadata()
    assert metadata.method == "align"
    assert metadata.overrides == {"preset": "auto", "precision": "fp32", "lr": 0.02}


def test_run_training_saves_model_after_on_train_end(finished_run):
    assert (twinview.load(finished_run.path).head[0].weight == 7).all()


def test_run_training_skips_hooks_for_finished_run(finished_run, images):
    method = AlignmentMethod(lr=0.02)
    run_training(method, images, finished_run.path, "cpu")
    assert method.hook_calls == []


def test_run_training_resumes_without_planning_again(images, tmp_path):
    with interrupt_training(step=2):
        run_training(AlignmentMethod(), images, tmp_path, "cpu", checkpoint_interval_seconds=1e-9)
    method = AlignmentMethod()
    run_training(method, images, tmp_path, "cpu")
    assert method.hook_calls == ["on_train_start", "build_objective", "on_train_end"]


def test_run_training_rejects_changed_setting(finished_run, images):
    with pytest.raises(TwinviewError, match=r"`lr` was 0\.02, is now 0\.03"):
        run_training(AlignmentMethod(lr=0.03), images, finished_run.path, "cpu")


def test_run_training_rejects_run_of_another_method(pretrained_run_directory, images):
    with pytest.raises(TwinviewError, match="command was pretrain, is now align"):
        run_training(AlignmentMethod(), images, pretrained_run_directory, "cpu")


def test_run_training_rejects_changed_images(finished_run, images):
    with pytest.raises(TwinviewError, match="different images"):
        run_training(AlignmentMethod(lr=0.02), images.sample_subset(20), finished_run.path, "cpu")


def test_source_never_compares_with_method_name():
    package_directory = Path(twinview.__file__).parent
    comparisons = [
        f"{path.relative_to(package_directory)}:{node.lineno}"
        for path in package_directory.rglob("*.py")
        if path.name != "migration.py"
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Compare | ast.MatchValue)
        and any(isinstance(child, ast.Constant) and child.value in BUILT_IN_METHOD_NAMES for child in ast.walk(node))
    ]
    assert comparisons == []
