"""Find injected label errors among the boxes of a Pascal VOC dataset: python benchmarks/box_audit.py"""

import shutil
from xml.etree import ElementTree

import numpy as np
from harness import SEEDS, create_temporary_directory, run_parts, unpack_dataset, use_empty_cache
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import twinview
from twinview.data.factory import load_dataset
from twinview.models.pretrained import DINOV2_SMALL

LABEL_NOISE_FRACTION = 0.05
IMAGE_SIZE = 70  # Five patches. The boxes are small, and this keeps the benchmark to minutes on a CPU.
# The baseline is scored at the best of these L2 penalties, chosen with knowledge of the errors.
BASELINE_PENALTIES = (1, 30, 1000)
FOLD_COUNT = 5


def compare_label_errors(results):
    """Change the class of random objects in the XML files. The dataset's own errors count as false findings."""
    use_empty_cache()
    directory = unpack_dataset("bccd")
    model = twinview.load(DINOV2_SMALL, image_size=IMAGE_SIZE)
    clean_dataset = load_dataset(directory, annotations=directory)
    true_labels = dict(zip(clean_dataset.paths, clean_dataset.labels, strict=True))
    for seed in SEEDS:
        annotations = write_noisy_annotations(directory / "Annotations", clean_dataset.classes, seed)
        dataset = load_dataset(directory, annotations=annotations).drop_repeated_paths()
        is_mislabeled = np.array(list(map(true_labels.get, dataset.paths))) != np.array(dataset.labels)
        findings = twinview.audit(model, directory, annotations=annotations)["findings"]
        score_by_path = {row["path"]: row["score"] for row in findings if row["finding"] == "label"}
        scores = np.array([score_by_path.get(path, 0) for path in dataset.paths])
        embeddings = twinview.embed(model, dataset)["embeddings"]
        results.add_row(
            seed=seed,
            boxes=len(dataset),
            errors=int(is_mislabeled.sum()),
            recall=float(np.mean(scores[is_mislabeled] > 0)),
            precision=float(np.mean(is_mislabeled[scores > 0])),
            average_precision=average_precision_score(is_mislabeled, scores),
            baseline_average_precision=max(
                average_precision_score(is_mislabeled, score_with_baseline(embeddings, dataset, penalty))
                for penalty in BASELINE_PENALTIES
            ),
        )


def write_noisy_annotations(source_directory, classes, seed):
    """Return a copy of the XML files, in which some objects have another class."""
    directory = shutil.copytree(source_directory, create_temporary_directory() / "Annotations")
    rng = np.random.default_rng(seed)
    for path in sorted(directory.glob("*.xml")):
        tree = ElementTree.parse(path)
        for name in tree.findall("object/name"):
            if rng.random() < LABEL_NOISE_FRACTION:
                name.text = str(rng.choice([label for label in classes if label != name.text]))
        tree.write(path)
    return directory


def score_with_baseline(embeddings, dataset, penalty):
    """Return 1 minus the out-of-fold probability of each box's label, under scikit-learn's logistic regression."""
    targets = dataset.encode_labels(dataset.classes)
    pipeline = make_pipeline(StandardScaler(), LogisticRegression(alpha=penalty, max_iter=1000))
    probabilities = cross_val_predict(
        pipeline, embeddings, targets, groups=dataset.groups, cv=GroupKFold(FOLD_COUNT), method="predict_proba"
    )
    return 1 - probabilities[np.arange(len(targets)), targets]


if __name__ == "__main__":
    run_parts("box_audit", {"label_errors": compare_label_errors})
