"""Reading of Label Studio's exports."""

import json

import pytest
from helpers.dataset_files import create_files, load_manifest_text

from twinview import TwinviewError
from twinview.data.factory import load_dataset
from twinview.data.label_format import NO_TAGS
from twinview.data.targets import parse_targets


def create_result(value, result_type="choices", control="animal"):
    return {"from_name": control, "to_name": "img", "type": result_type, "value": {result_type: value}}


def create_annotation(*choices, **fields):
    return {"result": [create_result(list(choices))] if choices else [], "was_cancelled": False} | fields


def load_tasks(directory, annotation_lists, references=None, **arguments):
    references = references or [f"{index}.png" for index in range(len(annotation_lists))]
    tasks = [
        {"id": index + 10, "data": {"photo": reference}, "annotations": annotations, "predictions": []}
        for index, (reference, annotations) in enumerate(zip(references, annotation_lists, strict=True))
    ]
    (directory / "export.json").write_text(json.dumps(tasks))
    return load_dataset(directory / "export.json", **arguments)


def test_convert_tasks_resolves_several_annotations(tmp_path, caplog):
    images = load_tasks(
        tmp_path,
        [
            [create_annotation("cat"), create_annotation("cat"), create_annotation()],
            [create_annotation("cat", was_cancelled=True), create_annotation("dog")],
            [create_annotation("cat"), create_annotation("dog", ground_truth=True)],
            [create_annotation("cat"), create_annotation("dog")],
            [create_annotation(was_cancelled=True)],
            [create_annotation()],
        ],
    )
    assert parse_targets(images).dataset.labels == ["cat", "dog", "dog", None, None, None]
    assert list(images.unsure_labels) == ["3.png"]
    assert "disagree, such as in task 13" in caplog.text


def test_convert_tasks_tells_no_tags_from_no_annotation(tmp_path):
    annotations = [[create_annotation("dog", "cat"), create_annotation("cat", "dog")], [create_annotation()], []]
    assert parse_targets(load_tasks(tmp_path, annotations)).dataset.labels == ["cat;dog", NO_TAGS, None]


@pytest.mark.parametrize("result_type", ["number", "rating"])
def test_convert_tasks_reads_numbers(tmp_path, result_type):
    annotations = [[{"result": [create_result(value, result_type)]}] for value in (0, 4)]
    targets = parse_targets(load_tasks(tmp_path, annotations))
    assert (targets.task, targets.values.tolist()) == ("regression", [0, 4])


def test_convert_tasks_requires_choice_among_controls(tmp_path):
    annotations = [[{"result": [create_result(["cat"]), create_result(3, "rating", "quality")]}]]
    with pytest.raises(TwinviewError, match=r"'animal', 'quality'.*`label_column`"):
        parse_targets(load_tasks(tmp_path, annotations))
    assert load_tasks(tmp_path, annotations, label_column="quality").labels == ["3"]


def test_convert_tasks_merges_tasks_of_one_image(tmp_path):
    assert load_tasks(tmp_path, [[], [create_annotation("cat")]], ["a.png", "a.png"]).labels == ["cat"]


def test_convert_tasks_ignores_predictions_and_imported_labels(tmp_path, caplog):
    tasks = [{"data": {"image": "a.png", "label": "cat"}, "predictions": [create_annotation("dog")]}]
    assert load_manifest_text(tmp_path, json.dumps(tasks), "export.json").labels == [None]
    assert "a prediction is not ground truth" in caplog.text


def test_convert_tasks_ignores_choices_of_regions(tmp_path, caplog):
    result = create_result(["cat"]) | {"value": {"x": 1, "y": 2, "choices": ["cat"]}}
    assert load_tasks(tmp_path, [[{"result": [result]}]]).labels == [None]
    assert "only choices, numbers and ratings of whole images" in caplog.text


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        (
            '[{"data": {"image": "a.png"}, "annotations": [{"result": 3}]}]',
            "index 0 has an invalid annotations.0.result",
        ),
        ('{"images": [], "annotations": []}', "COCO file, pass it as `annotations`"),
        ("[{", "not valid JSON"),
    ],
)
def test_malformed_json_is_rejected(tmp_path, text, pattern):
    with pytest.raises(TwinviewError, match=pattern):
        load_manifest_text(tmp_path, text, "export.json")


@pytest.mark.parametrize(
    "reference",
    [
        pytest.param("/data/local-files/?d=pets/my%20cat.png", id="below_export"),
        pytest.param("/data/local-files/?d=project%5Cpets%5Cmy%20cat.png", id="root_is_ancestor"),
        pytest.param("/data/local-files/?d=home/old/pets/my%20cat.png", id="moved"),
        pytest.param("http://localhost:8080/data/local-files/?d=pets/my%20cat.png", id="host_name"),
        pytest.param("/data/upload/3/0a1b2c3d-my_cat.png", id="upload"),
    ],
)
def test_label_studio_url_leads_to_file(tmp_path, reference):
    directory = create_files(tmp_path / "project", "pets/my cat.png")
    assert load_tasks(directory, [[]], [reference]).get_location(0) == str(directory / "pets/my cat.png")


@pytest.mark.parametrize(
    ("variable", "reference", "path"),
    [
        ("LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT", "/data/local-files/?d=pets/a.png", "pets/a.png"),
        ("LABEL_STUDIO_BASE_DATA_DIR", "/data/upload/3/0a1b2c3d-a.png", "media/upload/3/0a1b2c3d-a.png"),
    ],
)
def test_label_studio_url_follows_server_setting(tmp_path, monkeypatch, variable, reference, path):
    monkeypatch.setenv(variable, str(create_files(tmp_path / "server", path)))
    images = load_manifest_text(create_files(tmp_path / "downloads", "a.txt"), f"image,label\n{reference},cat\n")
    assert images.get_location(0) == str(tmp_path / "server" / path)


def test_upload_with_name_of_two_files_is_rejected(tmp_path):
    with pytest.raises(TwinviewError, match=r"could be cat/1\.png or dog/1\.png"):
        load_tasks(create_files(tmp_path, "cat/1.png", "dog/1.png"), [[]], ["/data/upload/3/0a1b2c3d-1.png"])


def test_other_url_is_kept(tmp_path):
    assert load_tasks(tmp_path, [[]], ["memory://bucket/a.png"]).paths == ["memory://bucket/a.png"]
