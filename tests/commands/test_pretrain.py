import re
import shutil
import signal
import socket

import numpy as np
import pytest
import torch
from helpers.synthetic_data import QUICK_SETTINGS, write_smooth_images
from helpers.training_runs import pretrain_and_read_losses, read_losses
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils._python_dispatch import TorchDispatchMode

import twinview
from twinview import TwinviewError
from twinview.checkpoint.run_directory import RunDirectory
from twinview.config.presets import PRETRAINING_PRESETS, VIEW_POLICIES
from twinview.losses.kernels import LOSS_KERNELS
from twinview.training.train_step import TrainStep
from twinview.training.training_module import TrainingModule

GROWING_VIEW_SETTINGS = QUICK_SETTINGS | {
    "steps": 8,
    "image_size": 32,
    "view_size": 32,
    "growing_views": True,
    "device": "cpu",
}


class SlowOperationRecorder(TorchDispatchMode):
    """Records the operations that would synchronize with a GPU, or that produce float64."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        is_synchronizing = re.search("local_scalar|nonzero|masked_select|unique", str(operation))
        if is_synchronizing or getattr(result, "dtype", None) == torch.float64:
            self.operations.append(operation)
        return result


def read_recipe(run_directory):
    return RunDirectory(run_directory).read_metadata().recipe


def pretrain_and_flatten_weights(data, output_directory, seed):
    encoder = twinview.pretrain(data, output_directory, **QUICK_SETTINGS, seed=seed, device="cpu")
    return torch.cat([tensor.flatten() for tensor in encoder.state_dict().values()])


@pytest.fixture(scope="module")
def reference_weights(labeled_directory, tmp_path_factory):
    return pretrain_and_flatten_weights(labeled_directory, tmp_path_factory.mktemp("reference"), seed=1)


@pytest.fixture(scope="module")
def grouped_manifest(labeled_directory, tmp_path_factory):
    rows = [f"{path},{path.parent.name}" for path in sorted(labeled_directory.glob("train/*/*"))]
    manifest = tmp_path_factory.mktemp("manifest") / "groups.csv"
    manifest.write_text("\n".join(["path,group", *rows]))
    return manifest


@pytest.fixture(scope="module")
def grouped_initial_loss(grouped_manifest, tmp_path_factory):
    return pretrain_and_read_losses(grouped_manifest, tmp_path_factory.mktemp("grouped"))[0]


@pytest.fixture(scope="module")
def three_image_run(tmp_path_factory):
    data = write_smooth_images(tmp_path_factory.mktemp("three-images"), 3)
    run_directory = tmp_path_factory.mktemp("three-image-run")
    twinview.pretrain(data, run_directory, **QUICK_SETTINGS | {"report": True})
    return run_directory


@pytest.fixture(scope="module")
def continued_run(pretrained_run_directory, tmp_path_factory):
    data = write_smooth_images(tmp_path_factory.mktemp("new-images"), 8)
    run_directory = tmp_path_factory.mktemp("continued")
    twinview.pretrain(data, run_directory, init=pretrained_run_directory, steps=1, report=False)
    return run_directory


@pytest.fixture(scope="module")
def growing_view_run(labeled_directory, tmp_path_factory):
    """The trained encoder, and the view size of each forward pass."""
    view_sizes = []
    forward = TrainingModule.forward

    def record_view_size(module, views):
        view_sizes.append(views.shape[-1])
        return forward(module, views)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(TrainingModule, "forward", record_view_size)
        encoder = twinview.pretrain(labeled_directory, tmp_path_factory.mktemp("growing"), **GROWING_VIEW_SETTINGS)
    return encoder, view_sizes


def test_pretrain_lowers_loss(pretrained_run_directory):
    losses = read_losses(pretrained_run_directory)
    assert losses[-1] < losses[0] - 0.7


def test_pretrain_logs_final_step_with_chance_loss(pretrained_run_directory):
    record = RunDirectory(pretrained_run_directory).read_metrics()[-1]
    assert record["step"] == 30
    assert record["chance"] == pytest.approx(np.log(31))


def test_pretrain_logs_diagnostic_metrics(pretrained_run_directory):
    ranking_metrics = {"orthogonal", "top1", "top5", "mean_rank"}
    other_metrics = {"views_per_second", "data_wait", "alignment", "uniformity", "effective_rank"}
    assert ranking_metrics | other_metrics <= RunDirectory(pretrained_run_directory).read_metrics()[-1].keys()


def test_pretrain_logs_losses_to_tensorboard(labeled_directory, tmp_path):
    losses = pretrain_and_read_losses(labeled_directory, tmp_path, tensorboard=True)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx(losses)


def test_pretrain_gives_same_weights_for_same_seed(reference_weights, labeled_directory, tmp_path):
    torch.rand(1)  # The result must not depend on the global generator's state.
    assert torch.equal(pretrain_and_flatten_weights(labeled_directory, tmp_path, seed=1), reference_weights)


def test_pretrain_gives_different_weights_for_different_seed(reference_weights, labeled_directory, tmp_path):
    assert not torch.equal(pretrain_and_flatten_weights(labeled_directory, tmp_path, seed=2), reference_weights)


def test_pretrain_preserves_global_random_state(labeled_directory, tmp_path):
    expected_state = torch.get_rng_state()
    twinview.pretrain(labeled_directory, tmp_path, **QUICK_SETTINGS, device="cpu")
    assert torch.equal(torch.get_rng_state(), expected_state)


@pytest.mark.parametrize("preset", PRETRAINING_PRESETS)
def test_pretrain_trains_with_preset_under_overrides(labeled_directory, tmp_path, preset):
    overrides = {"steps": 2, "image_size": 16, "batch_size": 8}
    if preset.startswith("simclr"):
        overrides["width"] = 0.125
    twinview.pretrain(labeled_directory, tmp_path, preset=preset, report=False, **overrides)
    expected_fields = PRETRAINING_PRESETS[preset] | overrides | {"epochs": None}
    recipe = read_recipe(tmp_path)
    assert {name: getattr(recipe, name) for name in expected_fields} == expected_fields
    assert len(read_losses(tmp_path)) == 2


def test_pretrain_prefers_keywords_to_toml_to_defaults(labeled_directory, tmp_path):
    config_path = tmp_path / "recipe.toml"
    config_path.write_text('policy = "digits"\ntime = "9m"\ntemperature = 0.3\nhead-dim = 7\n')
    twinview.pretrain(labeled_directory, tmp_path / "run", config=config_path, **QUICK_SETTINGS, temperature=0.4)
    recipe = read_recipe(tmp_path / "run")
    assert (recipe.temperature, recipe.head_dim, recipe.flip, recipe.time, recipe.steps) == (0.4, 7, 0, None, 4)


@pytest.mark.parametrize(
    "settings",
    [
        *({"loss": name} for name in LOSS_KERNELS),
        *({"policy": name} for name in VIEW_POLICIES),
        *({"optimizer": name} for name in ("lars", "sgd", "adamw")),
        {"optimizer": "sgd", "momentum": 0},
        {"precision": "bf16", "views": 5},
        {"precision": "fp16"},
        {"bank": True, "head_layers": 0},
    ],
    ids=str,
)
def test_pretrain_updates_backbone_with_setting(labeled_directory, tmp_path, settings):
    encoder = twinview.pretrain(labeled_directory, tmp_path, **QUICK_SETTINGS | settings)
    initial_weight = RunDirectory(tmp_path).read_initial_model().build_encoder().backbone.blocks[0][0].conv.weight
    trained_weight = encoder.backbone.blocks[0][0].conv.weight.cpu()
    assert trained_weight.isfinite().all()
    assert not torch.equal(trained_weight, initial_weight)


def test_pretrain_excludes_group_members_from_negatives(grouped_initial_loss, labeled_directory, tmp_path):
    assert grouped_initial_loss < pretrain_and_read_losses(labeled_directory, tmp_path)[0]


def test_pretrain_treats_group_members_as_positives(grouped_initial_loss, grouped_manifest, tmp_path):
    assert pretrain_and_read_losses(grouped_manifest, tmp_path, group_role="positive")[0] != grouped_initial_loss


def test_pretrain_limits_batch_size_to_dataset(three_image_run):
    assert read_recipe(three_image_run).batch_size == 3


def test_pretrain_writes_report_for_tiny_dataset(three_image_run):
    assert (three_image_run / "report.html").exists()


def test_pretrain_records_step_count_of_timed_run(labeled_directory, tmp_path):
    twinview.pretrain(labeled_directory, tmp_path, **QUICK_SETTINGS | {"steps": None, "time": "1s"})
    run = RunDirectory(tmp_path)
    assert run.read_metadata().total_steps == run.read_metrics()[-1]["step"]


@pytest.mark.parametrize(("image_size", "expected_precision"), [(16, "fp32"), (32, "bf16")])
def test_pretrain_avoids_cpu_bf16_on_single_pixel_maps(labeled_directory, tmp_path, image_size, expected_precision):
    settings = {"encoder": "simclr-resnet50", "small_stem": False, "precision": "bf16", "device": "cpu", "steps": 1}
    twinview.pretrain(labeled_directory, tmp_path, **QUICK_SETTINGS | settings | {"image_size": image_size})
    assert read_recipe(tmp_path).precision == expected_precision


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"encoder": "resnet19"}, "'resnet19'.* Did you mean"),
        ({"temperature": 0}, "`temperature` must be greater than 0"),
        ({"preset": "simclr"}, "`preset` must be one of"),
        ({"views": 1}, "views=1, an image has no positive"),
        ({"group_role": "positive"}, "group_role='positive' needs groups"),
        ({"freeze": "backbone", "head_layers": 0}, "nothing to train"),
        ({"small_stem": True}, "`small_stem` applies only to ResNets"),
        ({"encoder": "resnet18"}, r"width=0\.25 applies only to"),
        ({"encoder": "test_vit", "width": None, "optimizer": "muon"}, "Muon optimizer needs batch norm"),
        ({"device": "abacus"}, "abacus"),
        ({"init": "no/such/run"}, "neither a run directory nor a timm model"),
    ],
    ids=str,
)
def test_pretrain_rejects_invalid_setting_before_writing(labeled_directory, tmp_path, settings, expected_message):
    with pytest.raises(TwinviewError, match=expected_message):
        twinview.pretrain(labeled_directory, tmp_path / "run", **QUICK_SETTINGS | settings)
    assert not (tmp_path / "run").exists()


def test_pretrain_rejects_setting_that_contradicts_init(pretrained_run_directory, labeled_directory, tmp_path):
    with pytest.raises(TwinviewError, match=r"width=2\.0 conflicts with the starting model .* width is 0\.25"):
        twinview.pretrain(labeled_directory, tmp_path, init=pretrained_run_directory, width=2)


@pytest.mark.parametrize(("name", "expected_message"), [("missing", "missing"), ("empty", "no images")])
def test_pretrain_rejects_data_without_images(tmp_path, name, expected_message):
    (tmp_path / "empty").mkdir()
    with pytest.raises(TwinviewError, match=expected_message):
        twinview.pretrain(tmp_path / name, tmp_path / "run", **QUICK_SETTINGS)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("filename", "expected_message"), [("thesis.txt", "other files"), ("run.json", "not written by twinview")]
)
def test_pretrain_leaves_unrelated_directory_unchanged(labeled_directory, tmp_path, filename, expected_message):
    (tmp_path / filename).write_text("{}")
    with pytest.raises(TwinviewError, match=expected_message):
        twinview.pretrain(labeled_directory, tmp_path, **QUICK_SETTINGS)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {filename: "{}"}


def test_pretrain_run_is_usable_after_move_without_images_or_network(tmp_path, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("used the network"))
    data = write_smooth_images(tmp_path / "data", 8)
    images = np.random.default_rng(0).integers(0, 256, (4, 20, 20, 3), dtype=np.uint8)
    expected = twinview.pretrain(data, tmp_path / "run", **QUICK_SETTINGS, device="cpu").embed(images)
    shutil.rmtree(data)
    moved_directory = (tmp_path / "run").rename(tmp_path / "moved")
    np.testing.assert_array_equal(twinview.load(moved_directory).embed(images), expected)
    assert twinview.report(moved_directory)["findings"]


def test_pretrain_starts_from_weights_of_init(continued_run, pretrained_run_directory):
    initial_weights = RunDirectory(continued_run).read_initial_model().build_encoder().state_dict()
    torch.testing.assert_close(initial_weights, twinview.load(pretrained_run_directory).state_dict(), atol=0, rtol=0)


def test_pretrain_extends_provenance_of_init(continued_run, pretrained_run_directory):
    source_hashes = twinview.load(pretrained_run_directory).provenance.training_data.unlabeled
    assert set(twinview.load(continued_run).provenance.training_data.unlabeled) > set(source_hashes)


@pytest.mark.parametrize("freeze", ["bn", "backbone"])
def test_pretrain_refits_only_unfrozen_batch_norm(pretrained_run_directory, labeled_directory, tmp_path, freeze):
    encoder = twinview.pretrain(
        labeled_directory, tmp_path, init=pretrained_run_directory, freeze=freeze, steps=2, report=False, device="cpu"
    )
    source_buffers = dict(twinview.load(pretrained_run_directory).backbone.named_buffers())
    assert read_recipe(tmp_path).refit_bn
    assert 0 < encoder.head[1].num_batches_tracked <= 3
    torch.testing.assert_close(dict(encoder.backbone.named_buffers()), source_buffers, atol=0, rtol=0)


def test_pretrain_step_avoids_host_sync_and_float64(labeled_directory, tmp_path, monkeypatch):
    recorder = SlowOperationRecorder()
    run_step = TrainStep.__call__

    def run_recorded_step(*arguments):
        with recorder:
            return run_step(*arguments)

    monkeypatch.setattr(TrainStep, "__call__", run_recorded_step)
    twinview.pretrain(labeled_directory, tmp_path, **QUICK_SETTINGS, optimizer="lars", blur=0.5, device="cpu")
    assert recorder.operations == []


def test_pretrain_grows_views_in_first_half(growing_view_run):
    _, view_sizes = growing_view_run
    assert view_sizes[:8] == [16, 16, 24, 24, 32, 32, 32, 32]


def test_pretrain_resumes_growing_views_exactly(growing_view_run, labeled_directory, tmp_path):
    def send_interrupt_signal(record):
        if record["step"] == 3:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        twinview.pretrain(labeled_directory, tmp_path, on_log=send_interrupt_signal, **GROWING_VIEW_SETTINGS)
    resumed = twinview.pretrain(labeled_directory, tmp_path, **GROWING_VIEW_SETTINGS)
    uninterrupted, _ = growing_view_run
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), atol=0, rtol=0)
