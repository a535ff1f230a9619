import numpy as np
import pytest
import torch
from helpers.encoders import create_encoder

from twinview.methods.distillation.heads import PairedOutputs, TagDistiller, ValueDistiller, fit_class_offsets
from twinview.metrics.tags import compute_tag_calibration_error
from twinview.models.value_mapping import ValueMapping


def test_class_offsets_restore_the_rate_of_rare_predictions():
    signal, noise = torch.randn(2, 4000, generator=torch.Generator().manual_seed(0))
    teacher_logits = torch.stack([torch.zeros(4000), signal + noise - 2.4], dim=1)
    student_logits = torch.stack([torch.zeros(4000), signal - 2.4], dim=1)  # The teacher's conditional mean.
    expected_count = int(teacher_logits.argmax(1).sum())
    assert student_logits.argmax(1).sum() < 0.3 * expected_count
    corrected_logits = student_logits + fit_class_offsets(student_logits, teacher_logits)
    assert int(corrected_logits.argmax(1).sum()) == pytest.approx(expected_count, rel=0.15)


def test_tag_distiller_calibrates_overconfident_student():
    signal, noise = torch.randn(2, 4000, 2, generator=torch.Generator().manual_seed(0))
    teacher_logits = 2 * signal + 2 * noise - torch.tensor([0, 4])
    student = create_encoder(classes=["common", "rare"], task="multi-label")
    student.head = torch.nn.Linear(2, 2).requires_grad_(False)
    student.head.load_state_dict({"weight": 4 * torch.eye(2), "bias": torch.zeros(2)})
    outputs = PairedOutputs(student.head(signal), teacher_logits, np.arange(4000))
    expected = teacher_logits.sigmoid().numpy()
    assert compute_tag_calibration_error(outputs.student.sigmoid().numpy(), expected) > 0.15

    TagDistiller().calibrate_head(student, outputs, outputs)
    assert compute_tag_calibration_error(student.head(signal).sigmoid().numpy(), expected) < 0.02


@pytest.mark.parametrize("holdout_size", [5, 100])
def test_value_distiller_interval_covers_new_labels(holdout_size):
    generator = torch.Generator().manual_seed(0)
    mapping = ValueMapping([-10.0, 10.0], [-10.0, 10.0], interval_radius=1.645 * 0.3)
    student = create_encoder(classes=["value"], task="regression", value_mapping=mapping)
    teacher_spec = student.spec
    coverages = []
    for _ in range(100):
        student.spec = teacher_spec
        gaps, teacher_errors = torch.randn(2, holdout_size + 200, 1, generator=generator)
        outputs = PairedOutputs(0.5 * gaps[200:], torch.zeros(holdout_size, 1), np.arange(holdout_size))
        ValueDistiller().calibrate_head(student, outputs, outputs)
        errors = 0.5 * gaps[:200] + 0.3 * teacher_errors[:200]
        coverages.append((errors.abs() <= student.spec.value_mapping.interval_radius).float().mean())
    assert 0.88 <= np.mean(coverages) <= 0.93
