from dataclasses import replace

import twinview
from twinview.data.factory import load_dataset
from twinview.evaluation.evaluator import Evaluator


def test_evaluator_trains_each_sgd_probe_with_the_injected_trainer(pretrained_run_directory, labeled_directory):
    calls = []

    def create_untrained_classifier(encoder, dataset, *, classes, preset, epochs, seed):
        calls.append((set(dataset.splits), preset, epochs, seed))
        return encoder.clone_with_config(replace(encoder.spec, classes=classes))

    evaluator = Evaluator("sgd", probe_epochs=3, precision=None, seed=7, train_sgd_probe=create_untrained_classifier)
    result = evaluator.evaluate_encoder(twinview.load(pretrained_run_directory), load_dataset(labeled_directory), [])
    assert calls == [({"train"}, "simclr-linear", 3, 7)] * len(result["models"])
