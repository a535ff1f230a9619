"""Every command protects the user's files, and writes manifests that can be read back."""

import os
import shutil
from functools import partial

import pytest
from helpers.synthetic_data import create_smooth_image, write_image, write_smooth_images

import twinview
from twinview import TwinviewError
from twinview.data.factory import load_dataset

# Each name is a command with the extension of one of its output formats.
OUTPUT_NAMES = (
    "predict.csv",
    "embed.csv",
    "embed.npz",
    "duplicates.csv",
    "pick.csv",
    "search.png",
    "preview.png",
    "report.html",
    "export.pt2",
)


@pytest.fixture(scope="module")
def classifier_directory(pretrained_run_directory, labeled_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("classifier")
    twinview.finetune(pretrained_run_directory, labeled_directory, directory)
    return directory


@pytest.fixture
def data_directory(tmp_path):
    """Seven images, two of which are identical."""
    directory = write_smooth_images(tmp_path / "data", 6)
    shutil.copy(directory / "000.png", directory / "copy.png")
    return directory


@pytest.fixture
def run_command(pretrained_run_directory, classifier_directory, data_directory):
    """A function that runs the command of one of `OUTPUT_NAMES` with the keyword arguments it is given."""
    commands = {
        "predict": partial(twinview.predict, classifier_directory, data_directory),
        "embed": partial(twinview.embed, pretrained_run_directory, data_directory),
        "duplicates": partial(twinview.duplicates, pretrained_run_directory, data_directory),
        "pick": partial(twinview.pick, pretrained_run_directory, data_directory, count=3),
        "search": partial(twinview.search, pretrained_run_directory, data_directory, data_directory / "001.png"),
        "preview": partial(twinview.preview, data_directory),
        "report": partial(twinview.report, pretrained_run_directory, data=data_directory),
        "export": partial(twinview.export, pretrained_run_directory, format="torch"),
    }
    return lambda output_name, **arguments: commands[output_name.partition(".")[0]](**arguments)


@pytest.mark.parametrize("output_name", OUTPUT_NAMES)
def test_command_keeps_existing_user_file(run_command, tmp_path, output_name):
    output_path = tmp_path / output_name
    output_path.write_text("user data")
    with pytest.raises(TwinviewError, match=f"{output_name} exists"):
        run_command(output_name, out=output_path)
    assert output_path.read_text() == "user data"


@pytest.mark.parametrize("output_name", OUTPUT_NAMES)
def test_command_replaces_its_output_until_it_is_edited(run_command, tmp_path, output_name):
    output_path = tmp_path / output_name
    output_path.write_text("user data")
    run_command(output_name, out=output_path, overwrite=True)
    run_command(output_name, out=output_path)

    edited_content = output_path.read_bytes() + b" "
    output_path.write_bytes(edited_content)
    with pytest.raises(TwinviewError, match=f"{output_name} has been edited"):
        run_command(output_name, out=output_path)
    assert output_path.read_bytes() == edited_content
    assert {path.name for path in tmp_path.iterdir()} == {"data", output_name}


@pytest.mark.parametrize("output_name", ["search.png", "preview.png"])
@pytest.mark.parametrize("input_path", ["data/002.png", "link.png"])
def test_command_never_replaces_input_image(run_command, tmp_path, output_name, input_path):
    (tmp_path / "link.png").symlink_to(tmp_path / "data" / "002.png")
    with pytest.raises(TwinviewError, match="is an input"):
        run_command(output_name, out=tmp_path / input_path, overwrite=True)


def test_export_never_replaces_input_model(pretrained_run_directory):
    with pytest.raises(TwinviewError, match="is an input"):
        twinview.export(pretrained_run_directory, pretrained_run_directory, overwrite=True)


def test_preview_output_is_excluded_from_dataset(tmp_path):
    twinview.preview(write_smooth_images(tmp_path, 4), tmp_path / "views.png")
    assert twinview.preview(tmp_path, tmp_path / "views.png")["images"] == 4


@pytest.mark.parametrize("output_directory", ["data", ".", "results/nested"])
@pytest.mark.parametrize(
    ("output_name", "expected_row_count"),
    [("predict.csv", 9), ("embed.csv", 9), ("duplicates.csv", 2), ("pick.csv", 3)],
)
def test_csv_output_is_valid_manifest_in_any_directory(
    run_command, data_directory, tmp_path, caplog, output_directory, output_name, expected_row_count
):
    for seed, filename in enumerate((os.fsdecode(b"caf\xe9.png"), "=é, ;.png"), start=58):
        write_image(data_directory / filename, create_smooth_image(seed))
    output_path = tmp_path / output_directory / output_name
    run_command(output_name, out=output_path)

    images = load_dataset(output_path)
    assert len(images) == expected_row_count
    assert all(map(os.path.exists, images.iterate_input_files()))
    assert "Ignoring" not in caplog.text
