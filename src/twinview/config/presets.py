"""Named config layers: the papers' presets, the view policies and the optimizers' defaults.

docs/reference/presets.md gives the source of each preset's values.
"""

from typing import Literal

from twinview.config.layers import ConfigLayer

PresetName = Literal["auto", "simclr-imagenet", "simclr-cifar10", "stl10-tutorial", "wang-liu"]
ProtocolName = Literal["auto", "simclr-semi", "simclr-transfer", "simclr-linear", "wang-liu-linear", "stl10-scratch"]
PolicyName = Literal["photo", "aerial", "medical", "digits"]

# Not a layer: with this preset, the training method derives its defaults from the data, the device and the time.
AUTO_PRESET = "auto"

_SIMCLR_COMMON = ConfigLayer(
    head_layers=2,
    head_dim=128,
    head_bn=True,
    views=2,
    crop_min=0.08,
    interpolation="bicubic",
    flip=0.5,
    jitter=0.8,
    grey=0.2,
    standardize="none",
    optimizer="lars",
    momentum=0.9,
    weight_decay=1e-6,
    lr_scaling="linear",
    schedule="cosine",
    warmup_epochs=10,
)
_CIFAR_INPUT = ConfigLayer(image_size=32, center_crop=1.0, small_stem=True, blur=0.0)

PRETRAINING_PRESETS: dict[str, ConfigLayer] = {
    "simclr-imagenet": {
        **_SIMCLR_COMMON,
        "encoder": "simclr-resnet50",
        "image_size": 224,
        "center_crop": 0.875,
        "color_strength": 1.0,
        "blur": 0.5,
        "temperature": 0.1,
        "lr": 0.3,
        "batch_size": 4096,
        "epochs": 100,
    },
    "simclr-cifar10": {
        **_SIMCLR_COMMON,
        **_CIFAR_INPUT,
        "encoder": "simclr-resnet18",
        "color_strength": 0.5,
        "temperature": 0.5,
        "lr": 1.0,
        "batch_size": 512,
        "epochs": 1000,
    },
    "stl10-tutorial": {
        "encoder": "resnet18",
        "zero_init": False,
        "head_layers": 2,
        "head_width": 512,
        "head_bn": False,
        "image_size": 96,
        "center_crop": 1.0,
        "standardize": "half",
        "color_strength": 0.625,
        "hue": 0.1,
        "blur": 1.0,
        "optimizer": "adamw",
        "lr": 5e-4,
        "weight_decay": 1e-4,
        "lr_floor": 1 / 50,
        "lr_per_epoch": True,
        "temperature": 0.07,
        "batch_size": 256,
        "epochs": 500,
    },
    "wang-liu": {
        **_CIFAR_INPUT,
        "encoder": "resnet18",
        "zero_init": False,
        "head_layers": 1,
        "head_bn": False,
        "standardize": "data",
        "views": 1,
        "bank": True,
        "bank_momentum": 0.5,
        "crop_min": 0.2,
        "jitter": 1.0,
        "color_strength": 0.5,
        "hue": 0.4,
        "optimizer": "sgd",
        "lr": 0.03,
        "weight_decay": 5e-4,
        "schedule": "step",
        "lr_drops": (160 / 200, 190 / 200),
        "temperature": 0.3,
        "batch_size": 128,
        "epochs": 200,
    },
}

_CROP_AND_FLIP = ConfigLayer(views=1, jitter=0.0, grey=0.0, blur=0.0)
_NESTEROV_SGD = ConfigLayer(optimizer="sgd", nesterov=True, weight_decay=0.0, lr_scaling="linear")

FINETUNING_PRESETS: dict[str, ConfigLayer] = {
    "simclr-linear": {
        **_CROP_AND_FLIP,
        **_NESTEROV_SGD,
        "lr": 0.1,
        "batch_size": 4096,
        "epochs": 90,
        "freeze": "backbone",
    },
    # On up to 5% of the labels, `finetune` raises this to 60 epochs, which the paper uses on 1%.
    "simclr-semi": {
        **_CROP_AND_FLIP,
        **_NESTEROV_SGD,
        "lr": 0.05,
        "batch_size": 4096,
        "epochs": 30,
    },
    "simclr-transfer": {
        **_CROP_AND_FLIP,
        **_NESTEROV_SGD,
        "lr": 0.01,
        "lr_scaling": "none",
        "batch_size": 256,
        "steps": 20_000,
    },
    "wang-liu-linear": {
        **_CROP_AND_FLIP,
        "crop_min": 0.2,
        "optimizer": "sgd",
        "lr": 30.0,
        "weight_decay": 0.0,
        "schedule": "step",
        "lr_drops": (0.4, 0.6, 0.8),
        "lr_drop_factor": 0.2,
        "batch_size": 128,
        "epochs": 100,
        "freeze": "backbone",
    },
    "stl10-scratch": {
        "views": 1,
        "crop_min": 0.8,
        "jitter": 0.0,
        "blur": 1.0,
        "optimizer": "adamw",
        "lr": 1e-3,
        "weight_decay": 2e-4,
        "schedule": "step",
        "lr_drops": (0.7, 0.9),
        "batch_size": 64,
        "epochs": 100,
    },
}
# The SimCLR paper's grid for `simclr-transfer`: 7 learning rates from 1e-4 to 0.1, and either no weight decay or one of
# 7 from 1e-6 to 1e-3. The search divides each weight decay by the learning rate.
TRANSFER_LEARNING_RATES = tuple(10 ** (-4 + index / 2) for index in range(7))
TRANSFER_WEIGHT_DECAYS = (0.0, *(10 ** (-6 + index / 2) for index in range(7)))

VIEW_POLICIES: dict[str, ConfigLayer] = {
    "photo": {},
    # A flip and a 90-degree rotation generate all eight orientations. Color carries much of the signal.
    "aerial": {"flip": 0.5, "turn": 1.0, "color_strength": 0.25, "grey": 0.0},
    "medical": {"flip": 0.0, "crop_min": 0.5, "tilt": 10.0, "grey": 1.0, "color_strength": 0.4},
    "digits": {"flip": 0.0, "crop_min": 0.6, "tilt": 20.0, "color_strength": 0.4, "blur": 0.0},
}

# A learning rate suits only one optimizer, so an automatic config takes these values along with the optimizer.
OPTIMIZER_DEFAULTS: dict[str, ConfigLayer] = {
    "muon": {"optimizer": "muon", "lr": 0.03, "momentum": 0.8},
    "adamw": {"optimizer": "adamw", "lr": 1e-3, "momentum": 0.9, "weight_decay": 0.05},
    "sgd": {"optimizer": "sgd", "lr": 0.3, "momentum": 0.9, "weight_decay": 1e-4, "lr_scaling": "linear"},
    "lars": {"optimizer": "lars", "lr": 0.075, "momentum": 0.9, "weight_decay": 1e-6, "lr_scaling": "sqrt"},
}
