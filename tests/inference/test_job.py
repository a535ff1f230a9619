"""Any number of processes gives the result of one, for every source and destination."""

import json
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from helpers.archives import write_archive
from helpers.console import isolate_cli_process_settings  # noqa: F401
from helpers.csv_records import read_csv_records
from helpers.encoders import create_encoder
from helpers.processes import run_ranks
from helpers.simulated_processes import get_rank, run_on_ranks
from helpers.synthetic_data import create_smooth_image
from helpers.videos import write_video
from PIL import Image

import twinview
from twinview import TwinviewError
from twinview.checkpoint.serialization import save_encoder
from twinview.cli import main
from twinview.data.factory import load_dataset
from twinview.distributed import launcher
from twinview.inference import job, shards
from twinview.methods import anomaly_model, shared_anomaly_model
from twinview.models.config import AnomalyConfig


def read_embeddings(out):
    if out.endswith(".npz"):
        return np.load(out)["paths"].tolist(), np.load(out)["embeddings"]
    if out.endswith(".csv"):
        records = read_csv_records(Path(out))
        return [record["path"] for record in records], np.float32([list(row.values())[1:-1] for row in records])
    table = pyarrow.parquet.read_table(out).to_pydict()
    return table["path"], np.float32(table["embedding"])


@pytest.mark.parametrize("name", ["out.npz", "out.csv", "out.parquet", "parts/"])
@pytest.mark.parametrize(("source", "process_count"), [("image_directory", 3), ("shard_pattern", 2)])
def test_embed_in_several_processes_matches_one(classifier, image_directory, request, name, source, process_count):
    data = request.getfixturevalue(source)
    out = f"{image_directory.parent}/{name}"
    expected = twinview.embed(classifier, image_directory)
    results = run_on_ranks(process_count, lambda rank: twinview.embed(classifier, data, out))
    paths, embeddings = read_embeddings(out)
    assert [Path(path).name for path in paths] == expected["paths"]
    np.testing.assert_allclose(embeddings, expected["embeddings"], atol=1e-5)
    assert results == [results[0]] * process_count
    assert (results[0]["images"], [path[-7:] for path in results[0]["skipped"]]) == (19, ["005.png"])


def test_embed_without_shared_disk_needs_model_and_destination_on_main_node_only(classifier, image_directory, tmp_path):
    save_encoder(classifier, tmp_path / "node0" / "model.safetensors")

    def embed_on_node(rank):
        node = tmp_path / f"node{rank}"
        return twinview.embed(node / "model.safetensors", image_directory, f"{node}/parts/", device="cpu")

    run_on_ranks(2, embed_on_node)
    assert pyarrow.parquet.read_table(tmp_path / "node0" / "parts").num_rows == 19
    assert not (tmp_path / "node1").exists()


def test_embed_lists_only_own_shards_and_fills_no_cache(classifier, shard_pattern, tmp_path, monkeypatch):
    listed_shards = set()
    load_unlabeled_dataset = shards.load_unlabeled_dataset

    def record_shard(shard_set, **options):
        listed_shards.update((get_rank(), path) for path in shard_set.paths)
        return load_unlabeled_dataset(shard_set, **options)

    monkeypatch.setattr(shards, "load_unlabeled_dataset", record_shard)
    monkeypatch.setenv("TWINVIEW_CACHE", str(tmp_path / "cache"))
    run_on_ranks(3, lambda rank: twinview.embed(classifier, shard_pattern, f"{tmp_path}/parts/"))
    assert listed_shards == {(0, "0.tar"), (1, "1.tar"), (2, "2.tar")}
    assert not list((tmp_path / "cache").rglob("*"))


def test_embed_lists_corrupt_shard_and_continues(classifier, shard_pattern, tmp_path):
    (tmp_path / "shards" / "0.tar").write_bytes(b"not an archive" * 100)
    result = twinview.embed(classifier, shard_pattern, f"{tmp_path}/parts/")
    assert (result["images"], list(result["skipped"])) == (13, ["0.tar"])
    assert pyarrow.parquet.read_table(tmp_path / "parts").num_rows == 13


def test_embed_rejects_mostly_unreadable_images(classifier, image_directory, tmp_path):
    for path in sorted(image_directory.iterdir())[:11]:
        path.write_bytes(b"not an image")
    with pytest.raises(TwinviewError, match="Cannot use 11 of the 20 images"):
        twinview.embed(classifier, image_directory, f"{tmp_path}/parts/")
    assert not (tmp_path / "parts" / "_SUCCESS").exists()


def test_embed_rejects_processes_with_different_images(classifier, tmp_path):
    with pytest.raises(TwinviewError, match="`data` differs between rank 0 and rank 1"):
        run_on_ranks(2, lambda rank: twinview.embed(classifier, [create_smooth_image(rank)], tmp_path / "out.npz"))


def test_embed_failure_loses_one_part_per_process(classifier, shard_pattern, tmp_path, monkeypatch, computed_parts):
    out = f"{tmp_path}/parts/"
    compute_part = job.compute_part

    def fail_in_second_part(computation, summary, *arguments):
        result = compute_part(computation, summary, *arguments)
        if summary.key == (1, 1):
            raise TwinviewError("failure in rank 1")
        return result

    with monkeypatch.context() as patch, pytest.raises(TwinviewError, match="failure in rank 1"):
        patch.setattr(job, "compute_part", fail_in_second_part)
        run_on_ranks(2, lambda rank: twinview.embed(classifier, shard_pattern, out))
    assert not (tmp_path / "parts" / "_SUCCESS").exists()
    computed_parts.clear()
    results = run_on_ranks(3, lambda rank: twinview.embed(classifier, shard_pattern, out))
    # Rank 0 may notice the failure before or after it has written its second part.
    assert [key for key in sorted(computed_parts) if key != (0, 1)] == [(1, 1), (2, 0), (2, 1)]
    expected = twinview.embed(classifier, shard_pattern)
    assert results[0]["skipped"] == expected["skipped"] != {}
    np.testing.assert_array_equal(read_embeddings(out)[1], expected["embeddings"])


def test_anomalies_fits_one_model_for_all_processes_and_reruns(image_directory, tmp_path, monkeypatch, computed_parts):
    monkeypatch.setattr(anomaly_model, "create_anomaly_config", lambda *arguments: AnomalyConfig(32, 32))
    model = create_encoder()
    expected = twinview.anomalies(model, image_directory, heatmaps=tmp_path / "expected")
    fitting_ranks = []
    fit_anomaly_model = shared_anomaly_model.fit_anomaly_model

    def record_fit(*arguments, **keywords):
        fitting_ranks.append(get_rank())
        return fit_anomaly_model(*arguments, **keywords)

    def score_images(out, heatmaps):
        return run_on_ranks(2, lambda rank: twinview.anomalies(model, image_directory, out, heatmaps=heatmaps))[0]

    monkeypatch.setattr(shared_anomaly_model, "fit_anomaly_model", record_fit)
    first = score_images(f"{tmp_path}/parts/", tmp_path / "first")
    second = score_images(f"{tmp_path}/parts/", tmp_path / "second")
    assert (fitting_ranks, len(computed_parts)) == ([0], 5)
    assert first["highest"] == second["highest"]
    assert [image["path"] for image in first["highest"]] == [image["path"] for image in expected["highest"]]
    scores = pyarrow.parquet.read_table(tmp_path / "parts")["anomaly_score"]
    np.testing.assert_allclose(scores, expected["anomaly_scores"], rtol=1e-3)
    heatmaps = [np.int32(Image.open(tmp_path / name / "019.png.png")) for name in ("expected", "second")]
    np.testing.assert_allclose(*heatmaps, atol=1)

    score_images(tmp_path / "page.html", None)
    assert first["highest"][0]["path"] in (tmp_path / "page.html").read_text()


def test_predict_in_real_processes_matches_one(classifier, shard_pattern, tmp_path):
    save_encoder(classifier, tmp_path / "model.safetensors")
    arguments = ["predict", str(tmp_path / "model.safetensors"), shard_pattern, f"--out={tmp_path}/out.csv"]
    stdout, stderr = run_ranks("twinview", *arguments, "--device=cpu", "--json")
    assert list(json.loads(stdout)["skipped"]) == ["0.tar/005.png"]
    assert stderr.count("Skipped 1 unusable file") == 1
    assert load_dataset(tmp_path / "out.csv").labels == twinview.predict(classifier, shard_pattern)["labels"]


@pytest.mark.parametrize("command", ["embed", "predict", "anomalies"])
def test_devices_flag_launches_workers(monkeypatch, command):
    monkeypatch.setattr(launcher, "launch_workers", lambda process_count, arguments, device: process_count)
    with pytest.raises(SystemExit, match="3"):
        main([command, "model", "data", "--out=parts/", "--devices=3"])


def test_fps_applies_to_videos_in_shards_and_invalidates_parts(classifier, tmp_path):
    content = write_video(tmp_path / "clip.mp4", range(10)).read_bytes()
    for index in range(2):
        write_archive(tmp_path / f"shards/{index}.zip", {"clip.mp4": content})
    out = f"{tmp_path}/parts/"
    twinview.embed(classifier, tmp_path / "shards", out, fps=2)
    assert read_embeddings(out)[0] == load_dataset(tmp_path / "shards", fps=2).paths
    with pytest.raises(TwinviewError, match="was computed with another"):
        twinview.embed(classifier, tmp_path / "shards", out, fps=5)
