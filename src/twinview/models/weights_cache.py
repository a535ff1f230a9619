"""Which revision of a pretrained model twinview loads, and where its files are cached. Nothing here sends a request.

Two lookups use private functions of timm. They have to agree with timm's loader, and timm has no public equivalent.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

# The commit of each default model's Hub repository. The branch `main` is mutable, so it does not identify the weights.
PINNED_REVISIONS = {
    "timm/vit_small_patch14_dinov2.lvd142m": "4610ca143709d58a633b6397a74412c2c3842454",
    "timm/vit_base_patch14_dinov2.lvd142m": "4685c99dabffe5affac90bd99dbffd25801ae58d",
    "timm/mobilenetv4_conv_small.e2400_r224_in1k": "331fb803779522b685cf942e15f914fb6741c1eb",
}


def pin_revision(timm_config: Any) -> Any:
    """Pin the weights of a default model to their commit.

    Args:
        timm_config: timm's `PretrainedCfg`.

    Returns:
        A copy whose `hf_hub_id` ends in `@COMMIT`, or `timm_config` itself for any other model.
    """
    revision = PINNED_REVISIONS.get(timm_config.hf_hub_id)
    if revision is None:
        return timm_config
    return replace(timm_config, hf_hub_id=f"{timm_config.hf_hub_id}@{revision}")


def find_cached_hub_weights(hub_id: str, filename: str | None = None) -> Path | None:
    """Find a repository's weights in the Hub cache.

    Args:
        hub_id: `OWNER/NAME` or `OWNER/NAME@REVISION`.
        filename: The weights file, if it is not the default. As in timm, a safetensors copy of it is preferred.

    Returns:
        The file in its snapshot directory, or None if it has not been downloaded.
    """
    import huggingface_hub
    from timm.models._hub import _get_safe_alternatives

    repository, _, revision = hub_id.partition("@")
    filename = filename or huggingface_hub.constants.PYTORCH_WEIGHTS_NAME
    for candidate in (*_get_safe_alternatives(filename), filename):
        path = huggingface_hub.try_to_load_from_cache(repository, candidate, revision=revision or None)
        if isinstance(path, str):  # A file that is known not to exist gives a truthy sentinel.
            return Path(path)
    return None


def are_weights_on_disk(timm_config: Any) -> bool:
    """Check whether pretrained weights load without a download.

    Args:
        timm_config: timm's `PretrainedCfg`.

    Returns:
        Whether they are a local file, or are in the Hub cache or torch's download cache.
    """
    from timm.models._hub import check_cached_file

    if timm_config.file:
        return True
    if timm_config.hf_hub_id:
        return find_cached_hub_weights(timm_config.hf_hub_id, timm_config.hf_hub_filename) is not None
    return bool(check_cached_file(timm_config.url, check_hash=False))


def create_source_overlay(timm_config: Any) -> dict[str, Any]:
    """Point timm at a cached Hub file, because given only a repository the Hub client queries the server anyway.

    Args:
        timm_config: timm's `PretrainedCfg`.

    Returns:
        A `pretrained_cfg_overlay` that names the cached file or, if there is none, the revision of `timm_config`.
    """
    if not timm_config.hf_hub_id:
        return {}
    if path := find_cached_hub_weights(timm_config.hf_hub_id, timm_config.hf_hub_filename):
        return {"file": str(path), "custom_load": timm_config.custom_load == "hf"}
    return {"hf_hub_id": timm_config.hf_hub_id, "custom_load": timm_config.custom_load}
