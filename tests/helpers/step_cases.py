"""The loss, gradients and buffers of one float64 training step. As a program, it is one process of several."""

import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from twinview.config.recipe import Recipe
from twinview.data.image_dataset import ImageDataset
from twinview.distributed.process_group import SINGLE_PROCESS, init_distributed
from twinview.losses import MemoryBank
from twinview.losses.kernels import LOSS_KERNELS
from twinview.methods.pretraining.factory import METHODS
from twinview.models.backbones.registry import get_backbone_builder
from twinview.models.config import ModelConfig
from twinview.models.encoder import Encoder
from twinview.training.batch_loader import Batch
from twinview.training.objectives.classification import ClassificationObjective
from twinview.training.objectives.contrastive import ContrastiveObjective
from twinview.training.objectives.custom import CustomObjective
from twinview.training.objectives.distillation import DistillationObjective
from twinview.training.train_step import TrainStep
from twinview.training.training_module import TrainingModule
from twinview.transforms.multi_view import generate_views
from twinview.transforms.parameters import sample_view_parameters

DATASET_SIZE = 10
BATCH_SIZE = 7  # Divisible by neither 2 nor 3, so shards are unequal.
VIEW_SIZE = 12
OUTPUT_DIM = 8
BASE_SETTINGS = {
    "encoder": "compact",
    "width": 0.1,
    "head_width": 16,
    "head_dim": OUTPUT_DIM,
    "image_size": VIEW_SIZE,
    "batch_size": BATCH_SIZE,
}
CHUNKED_CASE = "chunked"


def build_contrastive_objective(recipe, encoder, groups=None):
    return ContrastiveObjective(recipe, groups, MemoryBank(DATASET_SIZE, OUTPUT_DIM) if recipe.bank else None)


def build_grouped_objective(recipe, encoder):
    return build_contrastive_objective(recipe, encoder, groups=np.arange(DATASET_SIZE) // 3)


def build_classification_objective(recipe, encoder):
    return ClassificationObjective(np.arange(DATASET_SIZE) % 3)


def build_distillation_objective(recipe, encoder):
    return DistillationObjective(torch.randn(DATASET_SIZE, OUTPUT_DIM), torch.randn(3, OUTPUT_DIM))


def build_custom_objective(recipe, encoder):
    return CustomObjective(lambda first, second: (first.T @ second).square().mean())


def build_method_objective(recipe, encoder):
    dataset = ImageDataset.from_paths("test", list(map(str, range(DATASET_SIZE))))
    dataset = replace(dataset, labels=["a", "b", "c", None, None] * 2)
    return METHODS[recipe.method](encoder, recipe, dataset)


METHOD_SETTINGS = {"build_objective": build_method_objective, "queue_size": 5, "predictor_width": 6, "prototypes": 6}
METHOD_CASES = {
    **{name: {"method": name, **METHOD_SETTINGS} for name in METHODS},
    "multi-crop": {"local_views": 2},
    "multi-crop dino": {"method": "dino", "local_views": 3, **METHOD_SETTINGS},
}
STEP_CASES = {
    **METHOD_CASES,
    **{name: {"loss": name, "hard_share": 0.4} for name in LOSS_KERNELS},
    "three views": {"views": 3},
    "bank": {"bank": True, "views": 1},
    "bank and groups": {"bank": True, "build_objective": build_grouped_objective},
    "groups ignored": {"build_objective": build_grouped_objective},
    "groups as positives": {"build_objective": build_grouped_objective, "group_role": "positive"},
    "resnet": {"encoder": "simclr-resnet18", "small_stem": True},
    "classification": {"classes": ("a", "b", "c"), "build_objective": build_classification_objective},
    "distillation": {"views": 1, "build_objective": build_distillation_objective},
    "custom loss": {"build_objective": build_custom_objective},
}


def create_step_and_batch(
    distributed=SINGLE_PROCESS, build_objective=build_contrastive_objective, classes=(), backbone=None, **settings
):
    """Return a seeded `TrainStep`, and this process's shard of a seeded batch."""
    recipe = Recipe(**BASE_SETTINGS | settings)
    arguments = get_backbone_builder(recipe.encoder).create_arguments(recipe, VIEW_SIZE)
    config = ModelConfig(recipe, arguments, 3, VIEW_SIZE, 1.0, "bilinear", [0.5] * 3, [0.25] * 3, classes=classes)
    module = TrainingModule(Encoder(config, backbone), "none").double().train()
    torch.manual_seed(0)
    loader = SimpleNamespace(
        batch_size=BATCH_SIZE,
        is_capturable=True,
        create_views=lambda pixels, parameters: generate_views(pixels, parameters, VIEW_SIZE).double(),
        create_local_views=lambda pixels, parameters: generate_views(pixels, parameters, recipe.local_size).double(),
    )
    objective = build_objective(recipe, module.encoder).double()
    train_step = TrainStep(module, objective, loader, recipe, distributed, allow_compile=False)

    local_slice = distributed.get_local_slice(BATCH_SIZE)
    pixels = torch.randint(256, (BATCH_SIZE, 16, 16, 3), dtype=torch.uint8)
    groups = []
    for view_count in filter(None, (recipe.views, recipe.local_views)):
        rng = np.random.default_rng(len(groups))
        parameters = sample_view_parameters(replace(recipe, views=view_count), np.ones(BATCH_SIZE), 3, rng)
        groups.append({name: values[:, local_slice] for name, values in parameters.items()})
    indices = torch.randperm(DATASET_SIZE)[:BATCH_SIZE]
    return train_step, Batch(indices, pixels[local_slice], groups[0], tuple(groups[1:]))


def compute_step_tensors(train_step, batch):
    """Return the loss, every gradient and every buffer after one backward pass, by name."""
    result = train_step.compute_gradients(train_step.eager_functions, batch)
    with torch.no_grad():
        train_step.objective.update_state(result.batch)
    return {
        "loss": result.loss,
        **{name: parameter.grad for name, parameter in train_step.module.named_parameters() if parameter.requires_grad},
        **{name: value.grad for name, value in train_step.objective.named_parameters() if value.requires_grad},
        **dict(train_step.module.named_buffers()),
        **dict(train_step.objective.named_buffers()),
    }


def main(output_directory):
    cases = STEP_CASES | {CHUNKED_CASE: {"chunk_size": 2, "views": 3}}
    with init_distributed(torch.device("cpu")) as distributed:
        results = {
            name: compute_step_tensors(*create_step_and_batch(distributed, **case)) for name, case in cases.items()
        }
        torch.save(results, output_directory / f"{distributed.rank}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
