"""Additive noise at a target SNR."""

import numpy as np
import pytest

from sercore.methods.snr_sweep import add_white_noise


@pytest.mark.parametrize("snr", [-10, 0, 35])
def test_white_noise_has_the_requested_snr(snr):
    clean = np.sin(np.arange(40_000, dtype=np.float32) / 9) / 5
    noise = add_white_noise(clean, snr, seed=0) - clean
    assert 10 * np.log10(clean.var() / noise.var()) == pytest.approx(snr, abs=0.1)
