"""Constrained types of config fields and command arguments. `validate_argument` enforces the constraints."""

from typing import Annotated, Final, Literal

from annotated_types import Ge, Gt, Interval

PositiveFloat = Annotated[float, Gt(0)]
NonNegativeFloat = Annotated[float, Ge(0)]
UnitInterval = Annotated[float, Interval(ge=0, le=1)]
PositiveFraction = Annotated[float, Interval(gt=0, le=1)]
Momentum = Annotated[float, Interval(ge=0, lt=1)]

NonNegativeInt = Annotated[int, Ge(0)]
PositiveInt = Annotated[int, Ge(1)]
IntAtLeastTwo = Annotated[int, Ge(2)]
SideLength = Annotated[int, Ge(4)]  # In pixels.
OrientationCount = Annotated[int, Interval(ge=1, le=4)]

FreezeMode = Literal["none", "bn", "backbone"]
GroupRole = Literal["ignore", "positive"]
Interpolation = Literal["bilinear", "bicubic"]
LossName = Literal[
    "nt-xent",
    "decoupled",
    "nt-logistic",
    "nt-logistic-semi-hard",
    "triplet",
    "triplet-semi-hard",
    "simple",
    "hard",
    "hard-simple",
]
LRScaling = Literal["none", "linear", "sqrt"]
MethodName = Literal["simclr", "moco", "nnclr", "supcon", "byol", "simsiam", "vicreg", "barlow-twins", "dino", "custom"]
OptimizerName = Literal["lars", "sgd", "adamw", "muon"]
OutputLayer = Literal["h", "z"]  # The embedding, or the output of the projection head.
Precision = Literal["fp32", "bf16", "fp16"]
ResizeMode = Literal["whole", "crop"]
ScheduleName = Literal["cosine", "step", "trapezoid"]
Standardization = Literal["none", "half", "data"]
TaskName = Literal["single-label", "multi-label", "regression"]

DEFAULT_METHOD: Final = "simclr"
CUSTOM_METHOD: Final = "custom"  # What a run records for a method that the user has passed as a class.
