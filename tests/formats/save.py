"""Save this release's fixtures: python tests/formats/save.py VERSION

Run it once, at the commit that releases a format. tests/checkpoint/test_migration.py then tests every later
release against the archive, which must never be regenerated.
"""

import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from helpers.synthetic_data import CLASS_NAMES, create_custom_encoder, create_pattern_image, write_image

import twinview

TINY_SETTINGS = {"width": 0.1, "head_width": 16, "head_dim": 8, "image_size": 16, "batch_size": 8, "precision": "fp32"}
SETTINGS_BY_RUN = {
    "encoder": TINY_SETTINGS | {"steps": 6, "report": False},
    "killed": TINY_SETTINGS | {"steps": 12, "bank": True, "checkpoint_every": 1e-9, "report": False},
    "classifier": {"steps": 3, "precision": "fp32"},
    "study": TINY_SETTINGS | {"steps": 2},
    "adapted": {"init": "encoder"},
    "patches": {"init": "encoder", "patches": True, "image_size": 48},
    "student": {"encoder": "compact", "width": 0.1, "image_size": 16, "steps": 4, "precision": "fp32"},
    "dino": TINY_SETTINGS | {"method": "dino", "local_views": 1, "prototypes": 8, "steps": 4, "report": False},
    "custom": {"head_width": 16, "head_dim": 8, "batch_size": 8, "precision": "fp32", "steps": 6, "report": False},
}
KILLED_RUN_SCRIPT = """
import json, os, signal, sys, twinview
from twinview.checkpoint.run_directory import RunDirectory
save_checkpoint = RunDirectory.save_checkpoint
def save_checkpoint_and_kill(self, tensors, model_config, trainer_state):
    save_checkpoint(self, tensors, model_config, trainer_state)
    if trainer_state.step == 6:
        os.kill(os.getpid(), signal.SIGKILL)
RunDirectory.save_checkpoint = save_checkpoint_and_kill
twinview.pretrain("images", "killed", **json.loads(sys.argv[1]))
"""


def write_labels(manifest_path, labels_per_class):
    rows = [f"images/train/{name}/{index}.png,{name}" for name in CLASS_NAMES for index in range(labels_per_class)]
    Path(manifest_path).write_text("\n".join(["path,label", *rows]) + "\n")


def save_derived_models(rng):
    """Save adapted encoders, an updated classifier, a student and a custom-encoder run; return their outputs."""
    for index, block_size in enumerate((1, 2, 4, 8) * 3):  # Saturated blocks, which are out-of-distribution.
        blocks = rng.integers(2, size=(16 // block_size, 24 // block_size, 3), dtype=np.uint8) * 255
        write_image(Path("noise", f"{index}.png"), blocks.repeat(block_size, axis=0).repeat(block_size, axis=1))
    adapted = twinview.adapt("images", "adapted", **SETTINGS_BY_RUN["adapted"])
    for labels_per_class in (4, 6):
        write_labels("labels.csv", labels_per_class)
        twinview.finetune("adapted", "labels.csv", "updated", unlabeled="images/train")
    twinview.distill("updated", "images", "student", **SETTINGS_BY_RUN["student"])
    custom = twinview.pretrain("images", "custom", encoder=create_custom_encoder(), **SETTINGS_BY_RUN["custom"])
    outputs = {"adapted_h": adapted.embed("images"), "custom_h": custom.embed("images")}
    anomaly_model = twinview.adapt("images", "patches", **SETTINGS_BY_RUN["patches"])
    outputs["patches_h"] = anomaly_model.embed("images")
    outputs["patches_threshold"] = anomaly_model.get_anomaly_detector().get_threshold(0.01)
    for name in ("updated", "student"):
        for data in ("images", "noise"):
            prediction = twinview.predict(name, data)
            outputs[f"{name}_{data}_probabilities"] = prediction["probabilities"]
            outputs[f"{name}_{data}_unfamiliar"] = prediction["unfamiliar"]
    return outputs


def save_later_models():
    """Save a run with a momentum encoder, and models of tags and of values; return their outputs."""
    outputs = {"dino_h": twinview.pretrain("images", "dino", **SETTINGS_BY_RUN["dino"]).embed("images")}
    paths = sorted(Path("images/train").glob("*/*.png"))
    tags = [f"{path.parent.name};even" if index % 2 == 0 else path.parent.name for index, path in enumerate(paths)]
    values = [CLASS_NAMES.index(path.parent.name) + index / 100 for index, path in enumerate(paths)]
    for task, labels in (("multi-label", tags), ("regression", values)):
        rows = [f"{path},{label}" for path, label in zip(paths, labels, strict=True)]
        Path(f"{task}.csv").write_text("\n".join(["path,label", *rows]) + "\n")
        twinview.finetune("encoder", f"{task}.csv", task, task=task)
    outputs["tag_probabilities"] = twinview.predict("multi-label", "images")["probabilities"]
    prediction = twinview.predict("regression", "images")
    return outputs | {name: prediction[name] for name in ("values", "lower", "upper")}


def save_fixtures(archive_path):
    rng = np.random.default_rng(0)
    for split, count in (("train", 8), ("test", 3)):
        for class_name in CLASS_NAMES:
            for index in range(count):
                write_image(
                    Path("images", split, class_name, f"{index}.png"), create_pattern_image(class_name, rng)[:16]
                )  # Not square, so that a crop has an effect.
    encoder = twinview.pretrain("images", "encoder", **SETTINGS_BY_RUN["encoder"])
    twinview.finetune("encoder", "images", "classifier", **SETTINGS_BY_RUN["classifier"])
    subprocess.run([sys.executable, "-c", KILLED_RUN_SCRIPT, json.dumps(SETTINGS_BY_RUN["killed"])], check=False)
    twinview.study("head", "images", "study", **SETTINGS_BY_RUN["study"])
    np.savez(
        "expected.npz",
        h=encoder.embed("images"),
        z=encoder.embed("images", "z"),
        probabilities=twinview.predict("classifier", "images")["probabilities"],
        killed=twinview.load("killed").embed("images"),
        unbroken=twinview.pretrain("images", "../unbroken", **SETTINGS_BY_RUN["killed"]).embed("images"),
        **save_derived_models(rng),
        **save_later_models(),
    )
    Path("calls.json").write_text(json.dumps(SETTINGS_BY_RUN))
    with tarfile.open(archive_path, "w:xz") as archive:
        for path in sorted(Path().iterdir()):
            archive.add(path)


if __name__ == "__main__":
    archive_path = Path(__file__).resolve().with_name(f"{sys.argv[1]}.tar.xz")
    with tempfile.TemporaryDirectory() as scratch_directory:
        os.environ["TWINVIEW_CACHE"] = f"{scratch_directory}/cache"
        Path(scratch_directory, "saved").mkdir()
        os.chdir(f"{scratch_directory}/saved")
        save_fixtures(archive_path)
