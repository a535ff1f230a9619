import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers.defect_classifiers import create_defect_classifier
from helpers.defects import adapt_with_detector, write_parts
from helpers.encoders import create_encoder
from helpers.exports import run_usage_code, write_geotiff
from helpers.synthetic_data import create_smooth_image
from PIL import Image
from transformers import AutoImageProcessor, AutoModel, dynamic_module_utils

import twinview
from twinview import TwinviewError
from twinview.data.intensity_window import IntensityWindow


@pytest.fixture(scope="module", autouse=True)
def isolate_module_cache(tmp_path_factory):
    """transformers copies the code of each export that it loads into this directory."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path_factory.mktemp("modules")))
        yield


@pytest.fixture(scope="module")
def parts_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("private_parts")
    write_parts(directory, good_count=27, defect_count=3)
    return directory


@pytest.fixture(scope="module")
def adapted_model(parts_directory, tmp_path_factory):
    return adapt_with_detector(parts_directory, tmp_path_factory.mktemp("private_runs"))


@pytest.fixture(scope="module")
def export_directory(adapted_model, parts_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export") / "adapted"
    result = twinview.export(adapted_model, directory, data=sorted(parts_directory.iterdir())[:2])
    assert result["format"] == "transformers"
    return directory


def load_without_twinview(directory):
    """Execute an export's code anew while no module of twinview can be imported."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        for name in list(sys.modules):
            if name.partition(".")[0] == "twinview":
                monkeypatch.setitem(sys.modules, name, None)
            elif name.startswith("transformers_modules."):
                monkeypatch.delitem(sys.modules, name)
        model, loading_info = AutoModel.from_pretrained(directory, trust_remote_code=True, output_loading_info=True)
        assert not any(loading_info.values())
        return model, AutoImageProcessor.from_pretrained(directory, trust_remote_code=True)


def test_transformers_export_embeds_files_as_embed_does(export_directory, adapted_model, ordinary_image_paths):
    model, processor = load_without_twinview(export_directory)
    with torch.no_grad():
        actual = model(**processor(ordinary_image_paths)).pooler_output
    np.testing.assert_allclose(actual, adapted_model.embed(ordinary_image_paths, precision="fp32"), atol=1e-3)
    images = [Image.open(path) for path in ordinary_image_paths]
    assert torch.equal(processor(images)["pixel_values"], processor(ordinary_image_paths)["pixel_values"])


def test_transformers_export_holds_no_private_name_and_no_pickle(export_directory, tmp_path_factory):
    assert {path.suffix for path in export_directory.iterdir()} == {".json", ".safetensors", ".md", ".py"}
    for path in export_directory.iterdir():
        content = path.read_bytes()
        for text in (str(tmp_path_factory.getbasetemp()), "private_", "defect_027"):
            assert text.encode() not in content, path.name


def test_transformers_export_imports_only_documented_packages(export_directory):
    imports = {name for path in export_directory.glob("*.py") for name in dynamic_module_utils.get_imports(path)}
    assert imports - sys.stdlib_module_names == {"transformers", "timm", "torch", "numpy", "PIL"}


def test_transformers_export_of_classifier_returns_decisions(adapted_model, parts_directory, tmp_path, capsys):
    classifier = create_defect_classifier(adapted_model, parts_directory)
    paths = [parts_directory / "defect_028.png", parts_directory / "good_003.png"]
    result = twinview.export(classifier, tmp_path / "classifier", data=paths)

    assert (result["labels_changed"], result["anomaly_flags_changed"]) == (0, 0)
    outputs = run_usage_code(result, paths[0])["outputs"]
    assert capsys.readouterr().out.startswith("defect\nanomaly_score: ")
    assert list(outputs) == result["outputs"]
    assert {"pooler_output", "probabilities", "unfamiliar", "anomaly_map"} < set(outputs)


def test_transformers_export_reads_multispectral_files(tmp_path):
    spec = create_encoder().spec.with_num_channels(5)
    model = create_encoder().clone_with_config(
        replace(spec, intensity_windows={"16-bit": IntensityWindow([0.0] * 5, [2550.0] * 5)})
    )
    pixels = np.dstack([create_smooth_image(0), create_smooth_image(1)])[..., :5] * np.uint16(10)
    path = write_geotiff(tmp_path / "scene.tif", pixels)
    result = twinview.export(model, tmp_path / "model", "transformers", data=[path])

    variables = run_usage_code(result)
    np.testing.assert_allclose(variables["embeddings"], model.embed([path]), atol=1e-4)
    assert torch.equal(variables["processor"](pixels)["pixel_values"], variables["images"])


def test_transformers_export_rejects_feature_maps(adapted_model, tmp_path):
    with pytest.raises(TwinviewError, match="requires the format timm, torch or onnx"):
        twinview.export(adapted_model, tmp_path / "model", "transformers", maps=True)


def test_timm_export_loads_through_auto_model_without_remote_code(tmp_path):
    encoder = create_encoder()
    image = Image.fromarray(create_smooth_image())
    twinview.export(encoder, tmp_path)
    with torch.no_grad():
        outputs = AutoModel.from_pretrained(tmp_path)(**AutoImageProcessor.from_pretrained(tmp_path)(image))
    np.testing.assert_allclose(outputs.pooler_output, encoder.embed(image), atol=1e-3)
