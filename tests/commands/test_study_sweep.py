"""Sweeps, and the comparison of runs."""

import csv
import json
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers.console import isolate_cli_process_settings  # noqa: F401
from helpers.study_rows import TEST_IMAGE_COUNT, create_arm_row
from helpers.synthetic_data import QUICK_SETTINGS
from PIL import Image

import twinview
from twinview import TwinviewError
from twinview.checkpoint.run_directory import RunDirectory
from twinview.cli import main
from twinview.config.user_config import UserConfig
from twinview.experiments import sweep
from twinview.experiments.grid import create_arms, parse_grid
from twinview.experiments.ranking import compute_accuracy_interval, rank_arms

SETTINGS = {name: value for name, value in QUICK_SETTINGS.items() if name != "report"} | {"steps": 2}
GRID = ["method=simclr,supcon", "lr=0.01,1e38"]
SPLIT = SimpleNamespace(
    test_indices=np.arange(TEST_IMAGE_COUNT),
    cluster_ids=np.arange(TEST_IMAGE_COUNT),
    targets=np.arange(TEST_IMAGE_COUNT) % 2,
    metric="top1",
)


@pytest.fixture(scope="module")
def sweep_result(labeled_directory, tmp_path_factory):
    return twinview.study("sweep", labeled_directory, tmp_path_factory.mktemp("sweep"), grid=GRID, seeds=2, **SETTINGS)


@pytest.fixture(scope="module")
def runs_directory(sweep_result):
    return Path(sweep_result["page"]).parent / "runs"


def test_sweep_reports_diverged_arms_and_scores_the_rest(sweep_result):
    assert [row["settings"] for row in sweep_result["rows"]] == [
        {"method": method, "lr": 0.01} for method in ("simclr", "supcon")
    ]
    assert sum("diverged" in sentence for sentence in sweep_result["conclusions"]) == 2
    assert sweep_result["winner"] is None
    assert len(sweep_result.to_pandas()) == 2
    for row in sweep_result["rows"]:
        assert row["interval"][0] <= row["top1"] <= row["interval"][1]
        assert {"uniformity", "tolerance", "alignment"} <= row.keys()


def test_sweep_writes_one_csv_column_per_setting(runs_directory):
    with (runs_directory.parent / "results.csv").open(encoding="utf-8-sig") as file:
        assert [row["method"] for row in csv.DictReader(file)] == ["simclr", "supcon"] * 2


def test_sweep_arm_equals_pretrain_run(runs_directory, labeled_directory, tmp_path):
    expected = twinview.pretrain(labeled_directory, tmp_path, lr=0.01, seed=1, report=False, **SETTINGS)
    actual = twinview.load(runs_directory / "00-seed1")
    assert np.array_equal(actual.embed(labeled_directory), expected.embed(labeled_directory))


def test_sweep_hides_test_labels_from_supcon(sweep_result, runs_directory):
    labels = RunDirectory(runs_directory / "02-seed0").read_manifest().labels
    assert labels.count(None) == sweep_result["rows"][0]["scored_on"]


def test_sweep_resumes_without_measuring_again(sweep_result, runs_directory, labeled_directory, monkeypatch):
    monkeypatch.delattr(sweep, "measure_run")
    resumed = twinview.study("sweep", labeled_directory, runs_directory.parent, grid=GRID, seeds=2, **SETTINGS)
    assert resumed == sweep_result
    with pytest.raises(TwinviewError, match="another study"):
        twinview.study("sweep", labeled_directory, runs_directory.parent, grid="lr=1,2", seeds=2, **SETTINGS)


def test_sweep_resumes_with_settings_in_another_order(sweep_result, runs_directory, labeled_directory, tmp_path):
    directory = shutil.copytree(runs_directory.parent, tmp_path / "sweep")
    shutil.rmtree(directory / "runs" / "02-seed1")
    resumed = twinview.study("sweep", labeled_directory, directory, grid=GRID[::-1], seeds=2, **SETTINGS)
    assert [(row["series"], row["top1"]) for row in resumed["runs"]] == [
        (row["series"], row["top1"]) for row in sweep_result["runs"]
    ]


def test_sweep_rejects_changed_unlabeled_image(labeled_directory, tmp_path):
    rows = [f"{path},{path.parent.name}" for path in sorted((labeled_directory / "train").glob("*/*"))]
    (tmp_path / "data.csv").write_text("\n".join(["path,label", *rows, "unlabeled.png,"]))
    run_sweep = partial(twinview.study, "sweep", tmp_path / "data.csv", tmp_path / "out", grid="views=2,3", **SETTINGS)
    Image.new("RGB", (32, 32), "red").save(tmp_path / "unlabeled.png")
    assert [row["million_views"] for row in run_sweep()["runs"]] == [64e-6, 96e-6]
    Image.new("RGB", (32, 32), "navy").save(tmp_path / "unlabeled.png")
    with pytest.raises(TwinviewError, match="different images"):
        run_sweep()


def test_parse_grid_converts_python_values_to_json():
    grid = parse_grid({"views": np.arange(2, 4), "depth": range(2), "steps": [np.int64(5)], "init": [Path("run")]})
    assert json.dumps(grid) == '{"views": [2, 3], "depth": [0, 1], "steps": [5], "init": ["run"]}'


def test_sweep_rejects_invalid_arm_before_training(labeled_directory, tmp_path):
    with pytest.raises(TwinviewError, match="In the arm views=1"):
        twinview.study("sweep", labeled_directory, tmp_path, grid="views=2,1", **SETTINGS)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("grid", "field_name", "expected_values"),
    [
        ("lr=1e-3, 0.1", "lr", [0.001, 0.1]),
        ("--head-bn=true,false", "head_bn", [True, False]),
        ("time=30s,1m", "time", [30, 60]),
        ("lr_drops=[0.5,0.9],[0.8]", "lr_drops", [(0.5, 0.9), (0.8,)]),
        ("standardize=none,data", "standardize", ["none", "data"]),
        ({"views": (2, 3, 2)}, "views", [2, 3]),
    ],
)
def test_create_arms_converts_values(grid, field_name, expected_values):
    arms = create_arms(parse_grid(grid), UserConfig({"steps": 5}))
    assert [arm.user_config.overrides[field_name] for arm in arms] == expected_values


def test_create_arms_merges_values_that_a_method_ignores():
    arms = create_arms(parse_grid(["method=simclr,byol", "temperature=0.1,0.2", "preset=wang-liu"]), UserConfig({}))
    assert [arm.name.removesuffix(" preset=wang-liu") for arm in arms] == [
        "method=simclr temperature=0.1",
        "method=simclr temperature=0.2",
        "method=byol",
    ]
    assert {arm.user_config.preset for arm in arms} == {"wang-liu"}


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ("lr", "list of values"),
        ("lr=0.1", "at least two values"),
        ("lr=[", "NAME=VALUE"),
        ("lrr=1,2", "Unknown setting"),
        ("lr=0.1,fast", "`lr` must"),
        ("seed=0,1", "seeds=2"),
        (["lr=1,2", "lr=3"], "twice"),
    ],
)
def test_grid_rejects_invalid_entry(grid, message):
    with pytest.raises(TwinviewError, match=message):
        create_arms(parse_grid(grid), UserConfig({}))


@pytest.mark.parametrize(
    ("second_counts", "expected_winner"),
    [([1400, 1410, 1390], "best"), ([1595, 1600, 1590], None), ([1100, 1900, 1500], None)],
    ids=["clear lead", "small lead", "noisy seeds"],
)
def test_rank_arms_names_winner_only_beyond_noise(second_counts, expected_winner):
    counts_by_name = {"worst": [1000, 1001, 1002], "best": [1600, 1605, 1595], "second": second_counts}
    rows = [create_arm_row(name, counts) | {"value": ""} for name, counts in counts_by_name.items()]
    assert rank_arms(rows, SPLIT).winner == expected_winner


def test_accuracy_interval_matches_binomial_error_and_grows_with_seed_variation():
    lower, upper = compute_accuracy_interval(create_arm_row("arm", [1000]), SPLIT)
    assert (upper - lower) / 2 == pytest.approx(100 * 1.96 * 0.5 / TEST_IMAGE_COUNT**0.5, rel=0.01)
    assert compute_accuracy_interval(create_arm_row("arm", [800, 1200, 1000]), SPLIT)[0] < lower - 10


def test_report_compares_runs_on_same_images(labeled_directory, pretrained_run_directory, tmp_path, capsys):
    run_directory = tmp_path / "<b>byol"
    twinview.pretrain(labeled_directory, run_directory, method="byol", eval_data=labeled_directory, **QUICK_SETTINGS)
    main(["report", str(pretrained_run_directory), str(run_directory), "--out", str(tmp_path / "page.html")])
    header, simclr_line, byol_line, *_ = capsys.readouterr().out.splitlines()
    assert "tolerance" in header
    assert "simclr" in simclr_line
    assert byol_line.startswith("<b>byol")
    page = (tmp_path / "page.html").read_text()
    assert "Accuracy by training time" in page
    assert "Accuracy by views seen" in page
    assert "<b>byol" not in page


def test_report_compares_runs_with_too_few_labels(runs_directory, labeled_directory, tmp_path):
    rows = [f"{min(directory.iterdir())},{directory.name}" for directory in (labeled_directory / "train").iterdir()]
    (tmp_path / "data.csv").write_text("\n".join(["path,label", *rows]))
    runs = [runs_directory / "00-seed0", runs_directory / "00-seed1"]
    result = twinview.report(runs, tmp_path / "page.html", data=tmp_path / "data.csv")
    assert "too few class labels" in result["notes"][0]
    assert [row.keys() & {"top1", "uniformity"} for row in result["runs"]] == [{"uniformity"}] * 2


def test_report_withholds_accuracy_of_run_that_saw_test_labels(runs_directory, labeled_directory, tmp_path):
    data = labeled_directory / "train"
    twinview.pretrain(data, tmp_path / "supervised", method="supcon", **QUICK_SETTINGS)
    result = twinview.report([runs_directory / "00-seed0", tmp_path / "supervised"], tmp_path / "page.html", data=data)
    assert ["top1" in row for row in result["runs"]] == [True, False]


def test_sweep_states_which_initial_weights_saw_scored_labels(pretrained_run_directory, labeled_directory, tmp_path):
    supervised = tmp_path / "supervised"
    twinview.pretrain(labeled_directory, supervised, method="supcon", **QUICK_SETTINGS)
    grid = {"init": [pretrained_run_directory, supervised]}
    result = twinview.study("sweep", labeled_directory, tmp_path / "sweep", grid=grid, steps=1, batch_size=16)
    (caveat,) = [sentence for sentence in result["conclusions"] if "scores too high" in sentence]
    assert caveat.startswith(str(supervised))
