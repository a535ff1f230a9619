"""The commands that take DATA, on every kind of source. Those that fit a model are slow, so each gets a few kinds."""

import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import fsspec
import pandas as pd
import pytest
from helpers.archives import encode_image, write_archive, write_files
from helpers.box_annotations import HEIGHT, WIDTH, create_coco, write_text
from helpers.encoders import create_encoder
from helpers.image_tables import list_content_hashes
from helpers.synthetic_data import create_smooth_image, write_image
from helpers.videos import write_video

import twinview
from twinview.data.factory import load_dataset

CLASSES = ("cat", "dog")
LABELS = CLASSES * 12
SAMPLE_COUNT = len(LABELS)
# An annotated image or a video holds two samples.
FILE_COUNT = SAMPLE_COUNT // 2
TRAINING_SETTINGS = {"steps": 1, "image_size": 16, "batch_size": 8, "width": 0.25, "precision": "fp32"}


@dataclass
class Source:
    data: Any
    options: dict[str, Any] = field(default_factory=dict)

    def run_command(self, command, model, *arguments, **options):
        return getattr(twinview, command)(model, self.data, *arguments, **self.options, **options)

    def load_dataset(self):
        return load_dataset(self.data, **self.options)

    def list_hashes(self):
        return list_content_hashes(self.load_dataset())


def create_members(labels):
    return {f"{label}/{index:02}.png".lstrip("/"): encode_image(index) for index, label in enumerate(labels)}


def write_zip(root, labels):
    return Source(write_archive(root / "images.zip", create_members(labels)))


def write_shards(root, labels):
    for shard_index in range(2):
        indices = range(shard_index, SAMPLE_COUNT, 2)
        members = {f"{index}.png": encode_image(index) for index in indices}
        members |= {f"{index}.cls": labels[index].encode() for index in indices if labels[index]}
        write_archive(root / f"part-{shard_index}.tar", members)
    return Source(root / "part-{0..1}.tar")


def write_parquet(root, labels):
    cells = [{"bytes": encode_image(index), "path": None} for index in range(SAMPLE_COUNT)]
    pd.DataFrame({"image": cells, "label": labels}).to_parquet(root / "images.parquet")
    return Source(root / "images.parquet")


def write_objects(root, labels):
    url = f"memory://{root.name}"
    fsspec.filesystem("memory").pipe({f"{url}/{name}": content for name, content in create_members(labels).items()})
    return Source(url)


def write_data_frame(root, labels):
    members = create_members([""] * SAMPLE_COUNT)
    write_files(root, members)
    return Source(pd.DataFrame({"path": [str(root / name) for name in members], "label": labels}))


def write_boxes(root, labels):
    objects = {f"{index}.png": [("cat", 0, 0, 30, 40), ("dog", 32, 4, 62, 44)] for index in range(FILE_COUNT)}
    for seed, name in enumerate(objects):
        write_image(root / name, create_smooth_image(seed, HEIGHT, WIDTH))
    source = Source(root, {"annotations": write_text(root / "boxes.json", json.dumps(create_coco(objects)))})
    if any(labels):
        return source
    source.run_command("embed", create_encoder(image_size=16), root / "boxes.csv")  # It writes no labels.
    return Source(root / "boxes.csv")


def write_videos(root, labels):
    for index in range(FILE_COUNT):
        write_video(root / labels[index] / f"{index}.mp4", range(9), first_number=37 * index)
    return Source(root, {"fps": 2})


@pytest.fixture(
    scope="module",
    params=[write_zip, write_shards, write_parquet, write_objects, write_data_frame, write_boxes, write_videos],
)
def source(request, tmp_path_factory):
    return request.param(tmp_path_factory.mktemp("source"), LABELS)


@pytest.fixture(scope="module")
def encoder():
    return create_encoder(image_size=16)


@pytest.fixture(scope="module")
def classifier():
    return create_encoder(image_size=16, classes=list(CLASSES))


def read_back_hashes(path):
    return list_content_hashes(load_dataset(path))


@pytest.mark.parametrize("command", ["predict", "cluster"])
def test_output_reads_back_as_source(command, source, classifier, tmp_path):
    source.run_command(command, classifier, tmp_path / "out.csv")
    assert sorted(read_back_hashes(tmp_path / "out.csv")) == sorted(source.list_hashes())


@pytest.mark.parametrize("source", [write_shards, write_videos], indirect=True)
def test_anomalies_output_reads_back_as_source(source, encoder, tmp_path):
    source.run_command("anomalies", encoder, tmp_path / "out.csv")
    assert sorted(read_back_hashes(tmp_path / "out.csv")) == sorted(source.list_hashes())


def test_convert_keeps_samples_and_labels(source, tmp_path):
    twinview.convert(source.data, tmp_path / "out.csv", **source.options)
    assert read_back_hashes(tmp_path / "out.csv") == source.list_hashes()
    assert load_dataset(tmp_path / "out.csv").labels == source.load_dataset().labels


def test_search_finds_sample_by_its_identifier(source, encoder, tmp_path):
    dataset = source.load_dataset()
    result = source.run_command("search", encoder, dataset.get_location(5), top=2, out=tmp_path / "out.png")
    # The center crops of two frames are equal, so the sample may be the second match.
    assert dataset.paths[5] in [match["path"] for match in result["results"][0]["matches"]]


def test_duplicates_compares_every_sample(source, encoder):
    result = source.run_command("duplicates", encoder)
    assert (result["images"], result["skipped"]) == (SAMPLE_COUNT, {})


def test_audit_findings_read_back_as_samples(source, encoder, tmp_path):
    # The labels are unrelated to the images, so some look wrong.
    source.run_command("audit", encoder, tmp_path / "out.csv")
    assert set() < set(read_back_hashes(tmp_path / "out.csv")) <= set(source.list_hashes())


def test_evaluate_shows_misclassified_samples(source, classifier, tmp_path):
    source.run_command("evaluate", classifier, out=tmp_path / "out.html")
    assert "data:image/" in (tmp_path / "out.html").read_text(encoding="utf-8")


def test_preview_counts_classes(source, tmp_path):
    result = twinview.preview(source.data, tmp_path / "out.png", image_size=16, **source.options)
    assert result["classes"] == Counter(LABELS)


def test_predict_sorts_every_sample(source, classifier, tmp_path):
    source.run_command("predict", classifier, sort_into=tmp_path / "sorted")
    assert len(load_dataset(tmp_path / "sorted")) == SAMPLE_COUNT


@pytest.mark.parametrize("source", [write_parquet], indirect=True)
def test_distill_trains_student(source, encoder, tmp_path):
    student = source.run_command("distill", encoder, tmp_path / "run", encoder="compact", **TRAINING_SETTINGS)
    assert len(student.embed(source.load_dataset())) == SAMPLE_COUNT


@pytest.mark.parametrize("source", [write_objects, write_boxes], indirect=True)
def test_report_reads_recorded_source(source, tmp_path, caplog):
    twinview.pretrain(source.data, tmp_path / "run", views=2, report=False, **source.options, **TRAINING_SETTINGS)
    twinview.report(tmp_path / "run")
    assert "only the logged metrics" not in caplog.text


def test_export_verifies_on_source(source, encoder, tmp_path):
    result = twinview.export(encoder, tmp_path / "model", "timm", data=source.data, **source.options)
    assert result["files_checked"] == SAMPLE_COUNT


@pytest.mark.parametrize("write_source", [write_parquet, write_data_frame])
def test_second_labeling_round_keeps_first_labels(write_source, encoder, tmp_path_factory, tmp_path):
    source = write_source(tmp_path_factory.mktemp("unlabeled"), [""] * SAMPLE_COUNT)
    model = encoder
    for round_index in range(2):
        path = tmp_path / f"{round_index}.csv"
        source.run_command("pick", model, path, count=4)
        table = pd.read_csv(path, dtype=str)
        table.loc[table["label"].isna(), "label"] = LABELS[:4]
        table.to_csv(path, index=False)
        twinview.finetune(model, path, tmp_path / f"run{round_index}")
        model = tmp_path / f"run{round_index}"
    assert len(set(read_back_hashes(path)) & set(source.list_hashes())) == 8
