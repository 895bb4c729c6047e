"""Whisper's fast paths, compared with the exact float32 computation."""

from unittest.mock import Mock

import pytest
import torch
from torch.nn import functional

from sercore.audio import load_audio
from sercore.encoders import batching, linear, whisper
from sercore.encoders.base import pool_statistics
from sercore.encoders.checkpoints import find_checkpoint
from sercore.encoders.silence import SilenceCache, find_sink_forming_layers
from sercore.utils import devices

CPU = torch.device("cpu")
requires_int8 = pytest.mark.skipif(
    not torch.cpu.get_capabilities().get("avx2"), reason="int8 is used only with AVX2"
)


@pytest.fixture(scope="module")
def waveforms(synthetic):
    lengths = 16000, 14321, 11840, 1600, 15999
    return [
        torch.from_numpy(load_audio(path, sample_rate=16000, trim=True)[:length])
        for path, length in zip(synthetic.path[:40:8], lengths, strict=True)
    ]


@pytest.fixture
def rng():
    return torch.Generator().manual_seed(0)


def load_whisper(monkeypatch, dtype, **options):
    monkeypatch.setattr(whisper, "get_weight_dtype", lambda device: dtype)
    return whisper.Whisper(find_checkpoint("whisper-tiny:2"), CPU, **options)


def compute_relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float32, 0.08), pytest.param(torch.int8, 0.1, marks=requires_int8)],
)
def test_embeddings_are_close_to_exact_path(dtype, tolerance, waveforms, monkeypatch):
    waveforms = waveforms[:3]
    expected = load_whisper(monkeypatch, dtype, is_exact=True)(waveforms)
    for part, actual in load_whisper(monkeypatch, dtype)(waveforms).items():
        assert 0 < compute_relative_error(actual, expected[part]) < tolerance


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float32, 1e-4), pytest.param(torch.int8, 1e-6, marks=requires_int8)],
)
def test_embedding_is_independent_of_batch_and_threads(dtype, tolerance, waveforms, monkeypatch):
    encoder, thread_count = load_whisper(monkeypatch, dtype), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        batched, unbatched = encoder(waveforms), [encoder([waveform]) for waveform in waveforms]
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(thread_count)
    for index, expected in enumerate(unbatched):
        for part in expected:
            assert compute_relative_error(batched[part][index], expected[part][0]) < tolerance


def test_layers_before_first_massive_activation_are_not_clustered():
    hidden_states = list(torch.ones(8, 50, 4))
    assert not find_sink_forming_layers(hidden_states)
    hidden_states[6][9, 0] = hidden_states[7][9, 0] = 100
    assert find_sink_forming_layers(hidden_states) == range(3, 7)


def test_clustered_silence_is_exact_when_keys_repeat(rng):
    keys, values = torch.randn(2, 3, 64, 8, generator=rng).repeat_interleave(8, dim=2)
    query, key, value = torch.randn(3, 2, 3, 10, 8, generator=rng)
    lengths = torch.tensor([10, 7])
    silence = SilenceCache.from_positions(1e-3 * keys, keys, values)
    actual = silence.attend(query, key, value, torch.arange(10) < lengths[:, None])
    for clip, length in enumerate(lengths):
        expected = functional.scaled_dot_product_attention(
            query[clip],
            torch.cat([key[clip, :, :length], keys[:, length:]], dim=1),
            torch.cat([value[clip, :, :length], values[:, length:]], dim=1),
        )
        torch.testing.assert_close(actual[clip], expected)


@requires_int8
def test_int8_linear_does_not_saturate_and_keeps_zero_exact(rng):
    weight, bias = torch.randn(2, 32, 64, generator=rng), torch.randn(32, generator=rng)
    extreme = torch.ones(1, 2, 64) * torch.tensor([[1.0], [0.0]])
    actual = linear.Int8Linear(torch.ones(32, 64), bias)(extreme)
    torch.testing.assert_close(actual, functional.linear(extreme, torch.ones(32, 64), bias))
    sparse = functional.pad(torch.tensor([[[-0.17, 3.0]]]), (0, 62))
    weight[0, :, :2] = 0
    actual = linear.Int8Linear(weight[0], bias)(sparse)
    torch.testing.assert_close(actual[0, 0], bias, atol=1e-4, rtol=0)


@requires_int8
def test_centred_int8_linear_is_accurate_for_inputs_with_large_mean(rng):
    weight, bias = torch.randn(32, 64, generator=rng), torch.randn(32, generator=rng)
    inputs = torch.randn(1, 50, 64, generator=rng) + 100 * torch.randn(64, generator=rng)
    actual = linear.make_linear(weight, bias, CPU, torch.int8, centre_inputs=True)(inputs)
    assert (actual - functional.linear(inputs, weight, bias)).std() < 0.15


def test_int8_is_not_used_with_bfloat16_or_accelerators(monkeypatch):
    assert linear.get_weight_dtype(torch.device("mps")) == torch.float32
    monkeypatch.setattr(devices, "get_compute_dtype", lambda device: torch.bfloat16)
    assert linear.get_weight_dtype(CPU) == torch.bfloat16


def test_masked_pooling_matches_mean_and_standard_deviation(rng):
    frames = torch.randn(2, 9, 4, generator=rng) + 3
    actual = pool_statistics(frames, torch.arange(9) < torch.tensor([[9], [5]]))[1]
    std, mean = torch.std_mean(frames[1, :5], dim=0, correction=0)
    torch.testing.assert_close(actual, torch.cat([mean, std]))


@pytest.mark.parametrize(("gigabytes", "expected"), [(4, 80), (80, 640)])
def test_cuda_batch_size_scales_with_memory(gigabytes, expected, monkeypatch):
    properties = Mock(total_memory=gigabytes * 2**30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    assert batching.get_batch_seconds(torch.device("cuda")) == expected
