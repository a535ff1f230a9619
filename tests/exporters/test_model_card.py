from dataclasses import replace

from helpers.encoders import create_encoder

import twinview
from twinview.exporters import model_card


def test_model_card_names_license_of_pretrained_weights():
    text = model_card._describe_license(create_encoder("test_vit.r160_in1k"))
    assert "`test_vit.r160_in1k`, whose license is apache-2.0" in text


def test_model_card_follows_runs_to_random_weights(classifier_directory):
    assert "from random weights" in model_card._describe_license(twinview.load(classifier_directory))


def test_model_card_omits_path_of_unknown_weights():
    model = create_encoder()
    model.provenance = replace(model.provenance, name="local-dir:/home/private/weights")
    text = model_card._describe_license(model)
    assert "not recorded" in text
    assert "private" not in text
