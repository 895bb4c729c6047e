"""Each saliency method must localise a cue inserted at a known time and frequency."""

from functools import partial

import numpy as np
import pandas as pd
import torch

from sercore.corpora.splits import ClaritySplit
from sercore.losses import compute_cross_entropy
from sercore.methods import mcil
from sercore.models import saliency
from sercore.models.emoception import Emoception
from sercore.models.member import FineTuneClassifier, FrozenBackbone, PoolOverTime
from sercore.models.saliency import compute_gradient_maps, compute_occlusion_map
from sercore.training import Dataset, TrainingConfig, compute_outputs, fit_network
from sercore.utils.devices import seed_rng

CPU = torch.device("cpu")
CONFIG = TrainingConfig(
    optimiser="adam", learning_rate=1e-2, final_learning_rate=1e-3, epochs=6, batch_size=16
)


def make_patched_spectrograms():
    """Return clips and noise spectrograms. Angry clips have an early, high-frequency patch."""
    clips = pd.DataFrame(
        {"clip": map(str, range(96)), "speaker": "a", "emotion": ["angry", "sad"] * 48}
    )
    spectrograms = np.random.default_rng(0).normal(-60, 3, (96, 64, 64)).astype(np.float32)
    spectrograms[::2, 44:60, 4:20] += 50
    return clips, spectrograms


def find_peak_quadrant(maps):
    mean = maps.mean(axis=0)
    row, column = np.unravel_index(mean.argmax(), mean.shape)
    return row >= len(mean) / 2, column >= mean.shape[1] / 2


def test_emoception_saliency_peaks_at_patch():
    _, spectrograms = make_patched_spectrograms()
    inputs, test_rows = spectrograms[:, np.newaxis], np.arange(80, 96)
    datasets = (Dataset(inputs, rows, rows % 2) for rows in np.split(np.arange(80), [64]))
    with seed_rng(0, CPU):
        network = Emoception(num_classes=2, bands=64, width=0.125)
    network = fit_network(
        network, *datasets, loss=compute_cross_entropy, config=CONFIG, seed=0, device=CPU
    ).network
    maps = compute_gradient_maps(network, "body.1", inputs, test_rows, device=CPU)
    outputs = compute_outputs(network, inputs, test_rows, device=CPU)
    assert (outputs.probabilities[::2, 0] > 0.5).all()
    assert find_peak_quadrant(maps[::2]) == (True, False)


def test_member_saliency_has_lowest_band_in_row_zero():
    clips, spectrograms = make_patched_spectrograms()
    frozen = FrozenBackbone(torch.nn.Sequential(torch.nn.AvgPool2d(8)), (0.25,) * 3, (0.25,) * 3)
    activations = frozen(torch.from_numpy(spectrograms)).half().numpy()[:, np.newaxis]
    member = mcil.Member("plain", torch.nn.Sequential(PoolOverTime()), 24, activations)
    split = ClaritySplit(1, ["angry", "sad"], clips[:64], clips[:0], clips[64:80], clips[80:])
    committee = mcil.train_on_precise_labels([member], [split], config=CONFIG, seed=0, device=CPU)
    assert find_peak_quadrant(mcil.compute_saliency(committee, member)[::2]) == (True, False)


def test_gradient_maps_are_cached_by_weights_and_rows(monkeypatch):
    inputs = np.random.default_rng(0).normal(size=(3, 1, 4, 4, 2)).astype(np.float32)
    network = FineTuneClassifier(torch.nn.Sequential(PoolOverTime()), num_features=8, num_classes=2)
    compute_maps = partial(compute_gradient_maps, network, "layers", inputs, device=CPU)
    assert not compute_maps(np.arange(2)).any()  # The head's weights start at zero.
    network.head[2].weight.data[0] = 1
    expected = compute_maps(np.arange(2))
    assert expected.any()
    assert not np.array_equal(compute_maps(np.arange(1, 3)), expected)
    monkeypatch.setattr(saliency, "copy_for_inference", None)
    assert np.array_equal(compute_maps(np.arange(2)), expected)


def test_occlusion_map_peaks_at_discriminative_tone():
    time = np.arange(19200) / 16000
    late_tone = np.sin(2 * np.pi * 5000 * time) * (time > 1.02)
    waveform = (np.sin(2 * np.pi * 300 * time) + late_tone).astype(np.float32)

    def predict_proba(waveforms):
        scores = np.array([abs(samples @ late_tone) / 2000 for samples in waveforms]) + 0.01
        return np.column_stack([1 - scores, scores])

    predicted, tiles = compute_occlusion_map(predict_proba, waveform)
    assert predicted == 1
    assert np.unravel_index(tiles.argmax(), tiles.shape) == (3, 5)
    assert np.abs(tiles[:3]).max() < 0.01 * tiles.max()
