import numpy as np
import pytest
from helpers.synthetic_data import create_smooth_image

import twinview
from twinview import TwinviewError


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "torch", "int8": True}, "int8=True requires format='onnx', got format='torch'"),
        ({"format": "onnx", "int8": True, "maps": True}, "int8=True cannot be combined with maps=True"),
        ({"format": "torchvision", "maps": True}, "maps=True requires .* got format='torchvision'"),
    ],
)
def test_export_rejects_incompatible_options(pretrained_run_directory, tmp_path, options, message):
    with pytest.raises(TwinviewError, match=message):
        twinview.export(pretrained_run_directory, tmp_path / "model", **options)


def test_export_does_not_replace_edited_readme(pretrained_run_directory, tmp_path):
    twinview.export(pretrained_run_directory, tmp_path / "model")
    readme_path = tmp_path / "model" / "README.md"
    readme_path.write_text("Edited by the user.")
    with pytest.raises(TwinviewError, match=r"README\.md .*(edited|modified)"):
        twinview.export(pretrained_run_directory, tmp_path / "model")
    assert readme_path.read_text() == "Edited by the user."


def test_export_does_not_replace_user_file_named_like_decoder(pretrained_run_directory, tmp_path):
    np.save(tmp_path / "image.npy", create_smooth_image())
    directory = tmp_path / "model"
    directory.mkdir()
    (directory / "decoder_model.py").write_text("# Written by the user.")
    with pytest.raises(TwinviewError, match=r"decoder_model\.py .*exists"):
        twinview.export(pretrained_run_directory, directory, data=tmp_path / "image.npy")
    assert [path.read_text() for path in directory.iterdir()] == ["# Written by the user."]
