"""Images in the tables of Hugging Face, for testing the tabular readers."""

import io

import pytest
from helpers.synthetic_data import create_smooth_image
from PIL import Image

from twinview.data.samples import read_samples


def encode_png(seed):
    """Encode a small image, whose content depends on `seed`, as the bytes of a PNG file."""
    buffer = io.BytesIO()
    Image.fromarray(create_smooth_image(seed, 8, 8)).save(buffer, "PNG")
    return buffer.getvalue()


def create_hugging_face_dataset(images, labels, names=("dog", "cat")):
    """Create a `Dataset` of files' bytes or paths, with class indices or lists of them. Skip if it is not installed."""
    datasets = pytest.importorskip("datasets")
    label_feature = datasets.ClassLabel(names=list(names))
    if any(isinstance(label, list) for label in labels):
        label_feature = datasets.List(label_feature)
    features = datasets.Features({"image": datasets.Image(), "label": label_feature})
    cells = [{"bytes": image, "path": "a.png"} if isinstance(image, bytes) else image for image in images]
    return datasets.Dataset.from_dict({"image": cells, "label": labels}, features)


def list_content_hashes(images):
    """List the content hash of each image, or the text of the error that makes it unreadable."""
    results = read_samples(images.get_samples(range(len(images))), None)
    return [str(result) if isinstance(result, Exception) else result[0] for result in results]
