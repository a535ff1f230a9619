import pytest

from twinview import TwinviewError
from twinview.config.presets import FINETUNING_PRESETS
from twinview.config.user_config import UserConfig, read_user_config


def write_toml(directory, text):
    path = directory / "recipe.toml"
    path.write_text(text, encoding="utf-8", newline="")
    return path


def test_user_config_validates_overrides_on_creation():
    with pytest.raises(TwinviewError, match="`lr` must be greater than 0"):
        UserConfig({"lr": -1})


def test_user_config_rejects_zero_steps():
    with pytest.raises(TwinviewError, match="`steps` must be at least 1"):
        UserConfig({"steps": 0})


def test_explicit_layer_prefers_overrides_to_policy():
    layer = UserConfig({"flip": 0.25}, policy="digits").explicit_layer
    assert (layer["flip"], layer["tilt"]) == (0.25, 20)


def test_explicit_layer_selects_crop_mode_for_center_crop():
    assert UserConfig({"center_crop": 0.9}).explicit_layer == {"center_crop": 0.9, "fit": "crop"}


def test_serialize_returns_json_values_without_unset_fields():
    serialized = UserConfig({"lr_drops": (0.5,)}).serialize({"teacher": "digest", "labels": None, "scratch": False})
    assert serialized == {"preset": "auto", "teacher": "digest", "lr_drops": [0.5]}


def test_read_user_config_prefers_arguments_to_file(tmp_path):
    path = write_toml(tmp_path, 'preset = "wang-liu"\npolicy = "digits"\ntime = "9m"\ntemperature = 0.3\nseed = 2\n')
    user_config = read_user_config({"steps": 4, "temperature": 0.4}, path, policy="Aerial")
    assert user_config == UserConfig({"steps": 4, "temperature": 0.4, "seed": 2}, "wang-liu", "aerial")


def test_read_user_config_accepts_windows_text_file(tmp_path):
    path = write_toml(tmp_path, "\ufeffhead-dim = 7\r\n")
    assert read_user_config({}, path).overrides == {"head_dim": 7}


def test_read_user_config_validates_overridden_file_value(tmp_path):
    with pytest.raises(TwinviewError, match="`lr` must be greater than 0"):
        read_user_config({"lr": 0.1}, write_toml(tmp_path, "lr = -1"))


def test_read_user_config_names_malformed_file(tmp_path):
    with pytest.raises(TwinviewError, match=r"recipe\.toml.* as UTF-8 TOML"):
        read_user_config({}, write_toml(tmp_path, "lr = "))


def test_read_user_config_rejects_preset_of_another_command():
    with pytest.raises(TwinviewError, match=r"`preset` must be one of auto, simclr-linear.*; got 'wang-liu'"):
        read_user_config({}, preset="wang-liu", presets=FINETUNING_PRESETS)
