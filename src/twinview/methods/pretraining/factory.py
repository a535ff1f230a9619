"""Selects the pretraining method for a command's arguments."""

from twinview.config.types import CUSTOM_METHOD, DEFAULT_METHOD
from twinview.config.user_config import UserConfig
from twinview.errors import TwinviewError, format_parameter
from twinview.methods.pretraining.barlow_twins import BarlowTwins
from twinview.methods.pretraining.byol import BYOL
from twinview.methods.pretraining.custom_loss import CustomLossPretraining
from twinview.methods.pretraining.dino import DINO
from twinview.methods.pretraining.method import PretrainingMethod
from twinview.methods.pretraining.moco import MoCo
from twinview.methods.pretraining.nnclr import NNCLR
from twinview.methods.pretraining.objective_method import ObjectivePretraining
from twinview.methods.pretraining.simclr import SimCLRPretraining
from twinview.methods.pretraining.simsiam import SimSiam
from twinview.methods.pretraining.supcon import SupCon
from twinview.methods.pretraining.vicreg import VICReg
from twinview.training.custom_components import NO_CUSTOM_COMPONENTS, CustomComponents
from twinview.training.objectives.self_supervised import SelfSupervisedObjective

METHODS: dict[str, type[SelfSupervisedObjective]] = {
    "moco": MoCo,
    "nnclr": NNCLR,
    "supcon": SupCon,
    "byol": BYOL,
    "simsiam": SimSiam,
    "vicreg": VICReg,
    "barlow-twins": BarlowTwins,
    "dino": DINO,
}


def create_pretraining_method(
    user_config: UserConfig, components: CustomComponents = NO_CUSTOM_COMPONENTS
) -> PretrainingMethod:
    """Create the pretraining method that the user's choices call for.

    Args:
        user_config: The preset, the view policy and the overrides.
        components: The user's custom backbone, augmentation, loss and method.

    Returns:
        A method to pass to `run_training`.

    Raises:
        TwinviewError: If a custom loss is combined with a method other than SimCLR, or a custom method is missing.
    """
    name = user_config.overrides.get("method", DEFAULT_METHOD)
    if name == DEFAULT_METHOD:
        method_class = SimCLRPretraining if components.loss is None else CustomLossPretraining
        return method_class(user_config, components)
    if components.loss is not None:
        raise TwinviewError(
            f"{format_parameter('method', name)} has its own loss. Remove it or {format_parameter('loss')}."
        )
    if name != CUSTOM_METHOD:
        return ObjectivePretraining(user_config, components, METHODS[name])
    if components.method is None:
        raise TwinviewError(
            f"{format_parameter('method', name)} stands for a subclass of `SelfSupervisedObjective`. Pass that class "
            "as `method` to `twinview.pretrain`."
        )
    return ObjectivePretraining(user_config, components, components.method)
