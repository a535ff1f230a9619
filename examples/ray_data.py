"""Classify image files with Ray Data, and write Parquet: python ray_data.py CLASSIFIER IMAGES OUTPUT_DIRECTORY

Ray needs one core for each actor, and one more to read files. On a cluster, call `ray.init()` in place of
`start_local_ray()`, and use paths that every node can read.
"""

import argparse
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import twinview

BATCH_SIZE = 256  # The number of images in one call of an actor.


class ImageBytesClassifier:
    """A Ray actor that maps the columns `path` and `bytes` to `path`, `label`, `unfamiliar` and `error`."""

    def __init__(self, classifier_path):
        self.classifier = twinview.load(classifier_path)

    def __call__(self, batch):
        labels, flags, errors = zip(*self.classify_images(list(batch["bytes"])), strict=True)
        return {"path": batch["path"], "label": list(labels), "unfamiliar": list(flags), "error": list(errors)}

    def classify_images(self, images):
        """Return one row for each image. If one is unreadable, the others still get their labels."""
        try:
            result = self.classifier.predict(images)
        except twinview.TwinviewError as error:
            if len(images) == 1:
                return [("", False, str(error))]
            return [row for image in images for row in self.classify_images([image])]
        return [(label, bool(flag), "") for label, flag in zip(result["labels"], result["unfamiliar"], strict=True)]


@contextmanager
def start_local_ray():
    """Run Ray on the loopback interface, without any connection to another host, and yield the `ray` module."""
    with tempfile.TemporaryDirectory() as home_directory:
        # Even with usage statistics off, Ray asks the metadata addresses of three clouds which one it runs on, unless
        # the home directory has this file.
        Path(home_directory, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(HOME=home_directory, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
        import ray  # It reads the last variable, which selects the loopback address, on import.

        with ray.init(address="local", include_dashboard=False):
            yield ray


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("classifier")
    parser.add_argument("images")
    parser.add_argument("output_directory")
    parser.add_argument("--actors", type=int, default=1, help="Number of copies of the model.")
    arguments = parser.parse_args()
    with start_local_ray() as ray:
        images = ray.data.read_binary_files(arguments.images, include_paths=True)
        predictions = images.map_batches(
            ImageBytesClassifier,
            fn_constructor_args=[Path(arguments.classifier).resolve()],
            batch_size=BATCH_SIZE,
            compute=ray.data.ActorPoolStrategy(size=arguments.actors),
        )
        predictions.write_parquet(arguments.output_directory)


if __name__ == "__main__":
    main()
