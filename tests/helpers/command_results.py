"""Numerical results of every command on one device, for comparison with another device."""

import numpy as np
from helpers.synthetic_data import QUICK_SETTINGS
from helpers.training_runs import pretrain_and_read_losses, read_losses

import twinview

# With a low learning rate, rounding differences between devices do not grow.
STABLE_SETTINGS = {"precision": "fp32", "optimizer": "sgd", "lr": 0.01}
ALL_AUGMENTATIONS = {"blur": 0.5, "turn": 0.5, "tilt": 5, "cutout": 0.5, "noise": 0.5}


def run_all_commands(data, output_directory, device):
    """Run every command on `device`, and return arrays of numbers by name."""
    encoder = twinview.pretrain(data, output_directory / "encoder", **QUICK_SETTINGS | STABLE_SETTINGS, device=device)
    probe = twinview.finetune(
        encoder, data, output_directory / "probe", labels=4, unlabeled=data / "train", device=device
    )
    write_pages(encoder, data, output_directory, device)
    return {
        "pretrain": read_losses(output_directory / "encoder"),
        **run_pretraining_variants(data, output_directory, device),
        **run_adaptation(output_directory / "encoder", data, output_directory, device),
        **run_distillation(probe, data, output_directory, device),
        **run_encoder_commands(encoder, data, output_directory, device),
        **run_classifier_commands(probe, data, output_directory, device),
    }


def assert_results_match(actual, expected):
    """Assert that two results of `run_all_commands` differ only by rounding."""
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, atol=0.05, rtol=0.02, err_msg=name)


def get_query_path(data):
    return data / "test" / "dots" / "03.png"


def write_pages(encoder, data, output_directory, device):
    """Run the commands whose only output is a page or an image."""
    twinview.preview(data, output_directory / "views.png", device=device)
    twinview.pick(encoder, data, output_directory / "labeling.html", count=6, device=device)
    twinview.cluster(encoder, data, output_directory / "clusters.html", device=device)
    settings = {"steps": 1, "batch_size": 8, "image_size": 8, "width": 0.1, "device": device}
    twinview.study("head", data, output_directory / "study", arms="nonlinear head with rotation", **settings)


def run_pretraining_variants(data, output_directory, device):
    variants = {
        "muon": {"lr": 0.002, "loss": "hard", **ALL_AUGMENTATIONS},
        "gradient_cache": STABLE_SETTINGS | {"chunk_size": 8},
        "moco": STABLE_SETTINGS | {"method": "moco", "local_views": 1, "steps": 2},
        "memory_bank": STABLE_SETTINGS | {"optimizer": "lars", "bank": True},
    }
    return {
        name: pretrain_and_read_losses(data, output_directory / name, device=device, **settings)
        for name, settings in variants.items()
    }


def run_adaptation(encoder_directory, data, output_directory, device):
    adapted = twinview.adapt(data, output_directory / "adapted", init=encoder_directory, device=device)
    twinview.finetune(adapted, data, output_directory / "finetuned", steps=2, **STABLE_SETTINGS, device=device)
    adaptation_losses = read_losses(output_directory / "adapted")
    return {
        # Each device draws different dropout masks, so only the trend of these losses is comparable.
        "adapt": [adaptation_losses[-1] < adaptation_losses[0]],
        "finetune": read_losses(output_directory / "finetuned"),
    }


def run_distillation(teacher, data, output_directory, device):
    settings = STABLE_SETTINGS | {name: QUICK_SETTINGS[name] for name in ("steps", "image_size", "width")}
    student_directory = output_directory / "student"
    student = twinview.distill(teacher, data, student_directory, encoder="compact", **settings, device=device)
    return {
        "distill": read_losses(student_directory),
        "student_prediction": twinview.predict(student, get_query_path(data), device=device)["probabilities"],
        "export": [twinview.export(student, output_directory / "exported")["relative_error"]],
    }


def run_encoder_commands(encoder, data, output_directory, device):
    evaluation = twinview.evaluate(encoder, data, baseline="none", device=device)
    cluster_sizes = twinview.cluster(encoder, data, count=3, device=device)["sizes"]
    matches = twinview.search(encoder, data, get_query_path(data), device=device)["results"][0]["matches"]
    audit = twinview.audit(encoder, data, output_directory / "audit.html", device=device)
    # The number of findings may differ near a threshold, so their total score per image is compared.
    audit_score = sum(finding["score"] for finding in audit["findings"]) / audit["images"]
    return {
        "embed": twinview.embed(encoder, data, layer="z", device=device)["embeddings"],
        "evaluate": [evaluation["models"][0]["knn"]["top1"] / 100],
        "report": [twinview.report(encoder, device=device)["figures"]["tolerance"]],
        "cluster": np.divide(cluster_sizes, sum(cluster_sizes)),
        "audit": [audit_score],
        "search": [match["similarity"] for match in matches],
        "duplicates": [len(twinview.duplicates(encoder, data, device=device)["groups"])],
    }


def run_classifier_commands(classifier, data, output_directory, device):
    predictions = twinview.predict(classifier, data, device=device)
    confidences = dict(zip(predictions["paths"], np.max(predictions["probabilities"], axis=1), strict=True))
    picked_paths = twinview.pick(classifier, data, count=6, device=device)["paths"]
    evaluation = twinview.evaluate(classifier, data, out=output_directory / "errors.html", device=device)
    return {
        "predict": predictions["probabilities"],
        "evaluate_classifier": [evaluation["top1"] / 100],
        "pick": [len(picked_paths), np.mean([confidences[path] for path in picked_paths])],
    }
