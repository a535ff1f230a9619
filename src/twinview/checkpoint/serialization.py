"""Model files and checkpoints: safetensors files that hold weights, the model config and provenance."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
import xxhash
from torch import Tensor, nn

from twinview.checkpoint import key_maps, migration
from twinview.checkpoint.metadata import TrainerState
from twinview.errors import TwinviewError
from twinview.models.config import ModelConfig
from twinview.models.encoder import Encoder
from twinview.models.provenance import TrainingDataHashes
from twinview.models.state_dict import StateDict
from twinview.optim.lr_scheduler import TrainingSchedule
from twinview.utils.atomic_io import write_bytes

MAX_MISMATCH_MESSAGE_LENGTH = 200  # torch lists every mismatched tensor, and the first few identify the problem.


class CorruptFileError(TwinviewError):
    """A weights file is unreadable, or holds values that are not finite."""


@dataclass(frozen=True)
class Checkpoint:
    """The content of a model file or of a training checkpoint, with in-memory names.

    Attributes:
        path: The file that was read.
        tensors: The encoder's state dict or, for a training checkpoint, the whole training state.
        model_config: Config of the encoder.
        training_data: Hashes of the encoder's training images. A training checkpoint has none.
        trainer_state: The trainer's state with the saved fields of its schedule, or None for a model file.
    """

    path: Path
    tensors: StateDict
    model_config: ModelConfig
    training_data: TrainingDataHashes
    trainer_state: TrainerState[dict[str, Any]] | None

    def build_encoder(self, backbone: nn.Module | None = None) -> Encoder:
        """Build the encoder, and load the saved weights into it.

        Args:
            backbone: The module that takes the backbone's weights, if the run has a custom backbone.

        Returns:
            The encoder, on the CPU.

        Raises:
            TwinviewError: If the weights do not match the network.
        """
        model = Encoder(self.model_config, backbone)
        model.provenance = replace(model.provenance, training_data=self.training_data)
        prefix = "" if self.trainer_state is None else key_maps.CHECKPOINT_ENCODER_PREFIX
        weights = {name.removeprefix(prefix): value for name, value in self.tensors.items() if name.startswith(prefix)}
        load_state_dict_strictly(model, weights, self.path)
        return model

    def read_trainer_state(self, current_schedule: TrainingSchedule) -> TrainerState[TrainingSchedule]:
        """Return the state from which training resumes.

        Args:
            current_schedule: The schedule that a new trainer has planned. It supplies any field that was not saved.

        Returns:
            The saved state, with a complete schedule.

        Raises:
            TwinviewError: If the file is a model file.
        """
        state = self.trainer_state
        if state is None:
            raise TwinviewError(f"{self.path} holds no trainer state, so training cannot resume from it.")
        schedule = replace(current_schedule, **state.schedule)
        return TrainerState(state.step, state.elapsed_seconds, schedule, state.scaler_state)


def save_encoder(model: Encoder, path: Path) -> None:
    """Atomically write a model file.

    Args:
        model: The encoder whose weights, config and provenance are saved.
        path: The file to write.
    """
    arrays = key_maps.to_saved_arrays(model.provenance.training_data)
    provenance_tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    write_bytes(path, serialize_tensors(model.state_dict() | provenance_tensors, model.spec))


def serialize_tensors(
    tensors: Mapping[str, Tensor],
    model_config: ModelConfig,
    trainer_state: TrainerState[TrainingSchedule] | None = None,
) -> bytes:
    """Serialize a model file or, with `trainer_state`, a training checkpoint.

    Args:
        tensors: Tensors on any device, by in-memory name.
        model_config: Config of the encoder.
        trainer_state: The state from which training would resume.

    Returns:
        The content of the safetensors file.
    """
    metadata = {
        migration.FORMAT_VERSION_KEY: str(migration.FORMAT_VERSION),
        key_maps.MODEL_CONFIG_KEY: json.dumps(key_maps.to_saved_dict(model_config)),
    }
    if trainer_state is not None:
        metadata[key_maps.TRAINER_STATE_KEY] = json.dumps(key_maps.to_saved_trainer_state(trainer_state))
    saved_tensors = {key_maps.to_saved_tensor_name(name): tensor for name, tensor in tensors.items()}
    return safetensors.torch.save(copy_tensors_to_cpu(saved_tensors), metadata)


def read_checkpoint_file(path: Path) -> Checkpoint:
    """Read a model file or a training checkpoint of any supported format.

    Args:
        path: The safetensors file.

    Returns:
        Its content, in the current format.

    Raises:
        CorruptFileError: If the file is unreadable, or a tensor holds NaN or +inf.
        TwinviewError: If twinview did not write the file, its format is too new, or it has an unknown key or tensor.
    """
    saved_tensors, metadata = _read_safetensors(path)
    if migration.FORMAT_VERSION_KEY not in metadata:
        raise TwinviewError(f"{path} was not saved by twinview: its metadata has no {migration.FORMAT_VERSION_KEY}.")
    migration.check_format_version(metadata[migration.FORMAT_VERSION_KEY], path)
    check_weights_finite(saved_tensors, path)

    saved_config = migration.upgrade_model_config(_parse_metadata_value(metadata, key_maps.MODEL_CONFIG_KEY, path))
    model_config = key_maps.from_saved_dict(ModelConfig, saved_config, path, f"{key_maps.MODEL_CONFIG_KEY}.")
    trainer_state = None
    if key_maps.TRAINER_STATE_KEY in metadata:
        saved_state = _parse_metadata_value(metadata, key_maps.TRAINER_STATE_KEY, path)
        trainer_state = key_maps.from_saved_trainer_state(saved_state, path)

    provenance_names = set(key_maps.PROVENANCE_TENSOR_NAMES.values())
    provenance_arrays = {}
    tensors = {}
    for name, tensor in saved_tensors.items():
        if name in provenance_names:
            provenance_arrays[name] = tensor.numpy()
        else:
            tensors[key_maps.from_saved_tensor_name(name, path, is_training_state=trainer_state is not None)] = tensor
    return Checkpoint(path, tensors, model_config, key_maps.from_saved_arrays(provenance_arrays), trainer_state)


def load_state_dict_strictly(module: nn.Module, weights: StateDict, path: Path) -> None:
    """Load weights whose names and shapes must match the module's exactly.

    Args:
        module: The module to load into.
        weights: The state dict.
        path: The file that it came from, for the error message.

    Raises:
        TwinviewError: If a tensor is missing, unexpected or of another shape.
    """
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        first_mismatch = str(error).splitlines()[1].strip()[:MAX_MISMATCH_MESSAGE_LENGTH]
        raise TwinviewError(f"The weights in {path} do not match the network. {first_mismatch}") from error


def copy_tensors_to_cpu(tensors: Mapping[str, Tensor]) -> StateDict:
    """Copy tensors into separate storage, because safetensors rejects tied weights.

    Args:
        tensors: Tensors on any device, by name.

    Returns:
        Detached, contiguous copies on the CPU.
    """
    return {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }


def compute_tensor_digest(description: object, tensors: Iterable[Tensor]) -> str:
    """Hash the bytes of some tensors. Runs save such digests, so the result must never change.

    Args:
        description: A value whose `ascii` representation is hashed first.
        tensors: Tensors on any device. Their order matters, but their names and memory formats do not.

    Returns:
        32 hexadecimal digits.
    """
    digest = xxhash.xxh3_128(ascii(description).encode())
    for tensor in tensors:
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def has_no_nan_or_posinf(tensor: Tensor) -> Tensor:
    """Check a tensor for values that only divergence or corruption produces. An attention mask may hold -inf.

    Args:
        tensor: A tensor of any dtype.

    Returns:
        A boolean scalar on the tensor's device, so that the caller decides when to synchronize.
    """
    if not tensor.is_floating_point():
        return tensor.new_ones((), dtype=torch.bool)
    return (tensor < torch.inf).all()


def check_weights_finite(tensors: Mapping[str, Tensor], source: object) -> None:
    """Check that no tensor holds NaN or +inf.

    Args:
        tensors: Tensors by name.
        source: The file or model name that they came from, for the error message.

    Raises:
        CorruptFileError: If one does.
    """
    for name, tensor in tensors.items():
        if not has_no_nan_or_posinf(tensor):
            raise CorruptFileError(
                f"{source} is corrupt: the values of tensor {name!r} are not finite. Restore it, or train it again."
            )


def _read_safetensors(path: Path) -> tuple[StateDict, dict[str, str]]:
    try:
        with safetensors.safe_open(os.fspath(path), "pt") as file:
            names = file.keys()
            return {name: file.get_tensor(name).clone() for name in names}, file.metadata() or {}
    except (safetensors.SafetensorError, OSError) as error:
        raise CorruptFileError(f"{path} is corrupt ({error}). Restore it, or train the run again.") from error


def _parse_metadata_value(metadata: Mapping[str, str], key: str, path: Path) -> Any:
    try:
        return json.loads(metadata.get(key, ""))
    except ValueError as error:
        raise CorruptFileError(f"{path} is corrupt: its metadata has no valid JSON under {key!r}.") from error
