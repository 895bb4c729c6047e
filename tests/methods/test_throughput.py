"""Notebook 06 times a network from audio files, at the settings of its stored predictions."""

from types import SimpleNamespace

import torch

from sercore.config import resolve_settings
from sercore.methods.experiment import Experiment
from tests.notebook_source import load_definitions


def test_each_timed_run_extracts_features_at_the_corpus_window_length(synthetic, monkeypatch):
    device, namespace = torch.device("cpu"), load_definitions("06")
    experiment = Experiment(synthetic[::40], resolve_settings("smoke"), "", device)
    stored_settings = resolve_settings("quick", hop=256)
    expected = Experiment(synthetic[::40], stored_settings, "", device).extract_features("mfsc")[0]
    namespace |= {
        "experiment": experiment,
        "sample": experiment.clips[:1],
        "run": SimpleNamespace(device=device),
    }
    load_features, loaded_kinds, shapes = Experiment._load_features, [], []

    def record_load(experiment, kind):
        loaded_kinds.append(kind)
        return load_features(experiment, kind)

    def record_shape(batch):
        shapes.append(batch.shape)
        return batch

    monkeypatch.setattr(Experiment, "_load_features", record_load)
    assert namespace["time_network"](record_shape, "mfsc", stored_settings) > 0
    assert (loaded_kinds, shapes) == (["mfsc"] * 2, [expected.shape] * 2)
