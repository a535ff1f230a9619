"""The record of a model's training images."""

import numpy as np

from twinview.models.provenance import SIGNATURE_DIM, SignatureTable, TrainingDataHashes


def create_hashes(*values):
    return np.array(values, np.uint64)


def create_signature_table(hashes, distance):
    vectors = np.full((len(hashes), SIGNATURE_DIM), distance, np.float16)
    return SignatureTable(create_hashes(*hashes), vectors, np.full(len(hashes), distance, np.float32))


def test_add_labeled_keeps_head_only_images_out_of_encoder_labeled():
    training_data = TrainingDataHashes().add_labeled(create_hashes(1, 2), create_hashes(), is_head_only=False)
    training_data = training_data.add_labeled(create_hashes(2, 3), create_hashes(), is_head_only=True)
    assert training_data.labeled.tolist() == [1, 2, 3]
    assert training_data.encoder_labeled.tolist() == [1, 2]


def test_add_labeled_ignores_missing_groups():
    training_data = TrainingDataHashes().add_labeled(create_hashes(1, 2), create_hashes(0, 7), is_head_only=True)
    assert training_data.groups.tolist() == [7]


def test_add_teacher_counts_head_only_labels_as_encoder_labeled():
    teacher = TrainingDataHashes().add_labeled(create_hashes(1, 2), create_hashes(), is_head_only=True)
    assert TrainingDataHashes().add_teacher(teacher).encoder_labeled.tolist() == [1, 2]


def test_signature_table_merge_prefers_other_table():
    merged = create_signature_table([3, 1], distance=1).merge(create_signature_table([3, 2], distance=2))
    assert merged.hashes.tolist() == [1, 2, 3]
    assert merged.neighbor_distances.tolist() == [1, 2, 2]
    assert merged.vectors[:, 0].tolist() == [1, 2, 2]
