"""Device-resident data gives the results of streamed data."""

import numpy as np
import torch

from sercore import losses, training
from sercore.models.emoception import Emoception
from sercore.training import datasets, loop
from sercore.utils import devices

RNG = np.random.default_rng(0)
INPUTS = [RNG.normal(size=(1 + (row % 5 == 0), 32, 32)).astype(np.float32) for row in range(50)]
DATASET = training.Dataset(INPUTS, np.arange(50), np.arange(50) % 2)


def test_resident_loader_yields_the_streaming_loaders_batches(monkeypatch):
    def list_batches():
        loader = datasets.WindowLoader(INPUTS, np.arange(50)[::-1], torch.device("cpu"))
        shuffled = loader.iterate_shuffled(DATASET.targets, 7, np.random.default_rng(0))
        return [*shuffled, *loader.iterate_in_order(16)]

    expected = list_batches()
    monkeypatch.setattr(datasets, "_fits_on_device", lambda *_: True)
    torch.testing.assert_close(list_batches(), expected, rtol=0, atol=0)


def test_training_step_reads_no_value_and_creates_no_cpu_tensor():
    """On the meta device either raises. On CUDA the first would synchronise with the host."""
    meta = torch.device("meta")
    network = devices.copy_to_device(Emoception(num_classes=2, bands=32, width=0.125), meta)
    config = training.TrainingConfig(
        optimiser="adadelta", learning_rate=1, final_learning_rate=1, epochs=1, batch_size=25
    )
    loss, total_loss = losses.MultiTaskLoss(neutral_index=0), torch.zeros((), device=meta)
    loader = datasets.WindowLoader(INPUTS, DATASET.rows, meta)
    batch = next(loader.iterate_shuffled(DATASET.targets, 2, np.random.default_rng(0)))
    loop._make_step(network, loss, config, total_loss)(1.0, *batch)
