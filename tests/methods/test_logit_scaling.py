from dataclasses import replace

import torch

import twinview
from twinview.methods.logit_scaling import scale_logits


def test_scale_logits_multiplies_the_output_of_a_classifier(pretrained_run_directory):
    encoder = twinview.load(pretrained_run_directory)
    classifier = encoder.clone_with_config(replace(encoder.spec, classes=["cat", "dog"])).eval()
    torch.nn.init.ones_(classifier.head.bias)
    images = torch.rand(2, 3, 16, 16, generator=torch.Generator().manual_seed(0), device="cpu").to(classifier.device)
    expected = 3 * classifier(images)
    scale_logits(classifier, 3.0)
    torch.testing.assert_close(classifier(images), expected)
