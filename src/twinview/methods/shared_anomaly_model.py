"""One anomaly model for all processes of a command, and for all reruns that add to the same parts."""

from twinview.checkpoint.serialization import copy_tensors_to_cpu, read_checkpoint_file, save_encoder
from twinview.data.image_dataset import ImageDataset
from twinview.inference.job import InferenceJob
from twinview.inference.part_computation import compute_model_digest
from twinview.inference.shards import compute_dataset_signature
from twinview.methods.anomaly_model import fit_anomaly_model
from twinview.models.config import ModelConfig
from twinview.models.encoder import Encoder
from twinview.models.state_dict import StateDict
from twinview.utils import disk_cache

MODEL_FILENAME = "model.safetensors"


def fit_shared_anomaly_model(job: InferenceJob, model: Encoder, reference: ImageDataset | None) -> Encoder:
    """Fit an anomaly model in the main process, and send it to the others.

    Args:
        job: The command. All of its processes must call this function.
        model: Supplies the backbone. It is not modified.
        reference: Images that are known to be normal. If None, the model is fitted on the job's images.

    Returns:
        A model with an anomaly detector, with the same weights in every process.

    Raises:
        TwinviewError: If the images are too few or do not suit the model.
    """

    def fit_model() -> Encoder:
        dataset = (job.data.load_sample() if reference is None else reference).drop_repeated_paths()
        if job.part_directory is None:
            return fit_anomaly_model(model, dataset, is_reference=reference is not None)
        return _fit_or_load_model(model, dataset, is_reference=reference is not None)

    def fit_state() -> tuple[ModelConfig, StateDict]:
        fitted = fit_model()
        return fitted.spec, copy_tensors_to_cpu(fitted.state_dict())

    if job.distributed.world_size == 1:
        return fit_model()
    return _build_model(model, *job.distributed.run_on_main_process(fit_state))


def _fit_or_load_model(model: Encoder, dataset: ImageDataset, is_reference: bool) -> Encoder:
    """Keep the model in the cache: a fit with another thread count rounds differently, and could not resume parts."""
    key = (compute_model_digest(model), compute_dataset_signature(dataset), is_reference)
    with disk_cache.open_cache_entry("detectors", dataset.name, key) as directory:
        path = directory / MODEL_FILENAME
        if not path.exists():
            save_encoder(fit_anomaly_model(model, dataset, is_reference=is_reference), path)
            disk_cache.try_free_space(directory, 0)
        checkpoint = read_checkpoint_file(path)
    return _build_model(model, checkpoint.model_config, checkpoint.tensors)


def _build_model(source: Encoder, config: ModelConfig, weights: StateDict) -> Encoder:
    model = source.clone_with_random_weights(config)
    model.load_state_dict(weights)
    model.provenance = source.provenance
    return model
