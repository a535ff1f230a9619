"""The README.md of an export that is a directory. It may be published, so it names no file of the exporting machine."""

from pathlib import Path

from twinview.checkpoint.run_directory import RunDirectory
from twinview.exporters.request import ExportRequest
from twinview.exporters.task_code import TASK_CODE
from twinview.exporters.usage_code import UsageCode
from twinview.models.encoder import Encoder

MODEL_CARD_FILENAME = "README.md"
DIRECTORY_PLACEHOLDER = Path("PATH_OF_THIS_DIRECTORY")
MODEL_CARD_TEMPLATE = """---
library_name: {library}
tags:
- timm
- {task}
---
# A `{encoder}` model trained with twinview

It takes {num_channels}-channel images of {width} x {height} px, scaled to [0, 1] {scaling}, and returns
{output}. It has been verified only on images like those that it was trained on.
{note}
## Usage

````python
{usage_code}
````

## License

{license}
"""


def format_model_card(request: ExportRequest, library: str, note: str, usage_code: UsageCode) -> str:
    """Describe an export.

    Args:
        request: The export.
        library: The library that loads it.
        note: Further paragraphs, with a line break before and after them.
        usage_code: The code that the export is verified with.

    Returns:
        Markdown with the Hugging Face Hub's front matter.
    """
    config = request.model.spec
    height, width = request.input_shape
    is_classifier = request.task is not None and request.task.has_classes
    return MODEL_CARD_TEMPLATE.format(
        library=library,
        task="image-classification" if is_classifier else "image-feature-extraction",
        encoder=config.architecture.encoder,
        num_channels=config.bands,
        height=height,
        width=width,
        scaling="by `intensity_windows` in `config.json`" if config.intensity_windows else "from 8 bits",
        output=_describe_output(request),
        note=note,
        usage_code=usage_code.format_anonymous_code(DIRECTORY_PLACEHOLDER),
        license=_describe_license(request.model),
    )


def _describe_output(request: ExportRequest) -> str:
    if request.options.outputs_feature_maps:
        return "feature maps, with `features_only=True`"
    if request.task is None:
        return f"embeddings of {request.model.embedding_dim} dimensions"
    output = TASK_CODE[request.task.name].description
    if request.decision_threshold is not None:
        output += ". Apply its `decision_threshold` to their softmax, in place of taking the largest logit"
    return output


def _describe_license(model: Encoder) -> str:
    import timm  # It is slow to import.

    origin = _find_initial_weights(model)
    if origin is None:
        return "It was trained from random weights, so no license of a pretrained model applies."
    timm_config = timm.get_pretrained_cfg(origin) if timm.is_model(origin) else None
    if timm_config is None:
        return "The license of the weights that it started from applies. It is not recorded, so look it up."
    return (
        f"It is derived from timm's `{timm_config.architecture}.{timm_config.tag}`, whose license is "
        f"{timm_config.license or 'not stated'}. Those terms apply to these weights."
    )


def _find_initial_weights(model: Encoder) -> str | None:
    """Follow the runs that a model started from. Return a name or a path, or None for random weights."""
    if "." in model.builder.name:  # The tag of timm's weights is saved with the model, which may outlive the runs.
        return model.builder.name
    origin = str(model.provenance.run_directory or model.name)
    visited_origins = set()
    while origin not in visited_origins and (run := RunDirectory(Path(origin))).metadata_path.is_file():
        visited_origins.add(origin)
        metadata = run.read_metadata()
        if not (run_origin := metadata.recipe.init or metadata.overrides.get("model")):
            return None
        origin = run_origin
    return origin
