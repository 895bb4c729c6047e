import hashlib
import json
import shlex
import sys
from functools import partial
from unittest.mock import Mock

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import soundfile
import torch
import transformers

from sercore import SercoreError
from sercore.audio import load_audio
from sercore.encoders import encoding, whisper
from sercore.encoders.base import pool_statistics
from sercore.encoders.batching import limit_threads
from sercore.encoders.checkpoints import find_checkpoint
from sercore.encoders.embeddings import embed_files
from sercore.encoders.linear import get_weight_dtype
from sercore.encoders.whisper import Whisper
from sercore.errors import UnavailableError
from sercore.utils import devices
from sercore.utils.cache import use_temporary_cache

CPU = torch.device("cpu")
SMALL_CONFIG = {
    "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 48,
    "conv_dim": [16] * 7, "num_conv_pos_embedding_groups": 2,
}  # fmt: skip
SMALL_WHISPER_CONFIG = {
    "d_model": 32, "encoder_layers": 2, "decoder_layers": 1, "encoder_attention_heads": 2,
    "decoder_attention_heads": 2, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48,
}  # fmt: skip


@pytest.fixture(autouse=True)
def _use_float32(monkeypatch):
    monkeypatch.setattr(devices, "get_compute_dtype", lambda device: torch.float32)
    monkeypatch.setattr(
        whisper, "get_weight_dtype", lambda device: devices.get_compute_dtype(device)
    )
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def waveforms(synthetic):
    return [load_audio(path, sample_rate=16000) for path in synthetic.path[:40:8]]


def make_small_model(kind, **overrides):
    sizes = SMALL_WHISPER_CONFIG if kind == "whisper" else SMALL_CONFIG
    config = transformers.AutoConfig.for_model(kind, **sizes, **overrides)
    return transformers.AutoModel.from_config(config).eval()


def save_small_model(kind, directory, **overrides):
    model = make_small_model(kind, **overrides)
    model.save_pretrained(directory)
    return model


def embed_waveforms(name, waveforms):
    encoder = encoding.load_encoder(find_checkpoint(str(name)), CPU)
    rows = encoding.encode_waveforms(encoder, waveforms, device=CPU)
    return np.array([np.hstack(list(row.values())) for row in rows], dtype=float)


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def test_whisper_matches_transformers_at_30_seconds_and_approximates_it_on_short_clips(waveforms):
    checkpoint = find_checkpoint("whisper-tiny")
    encoder = encoding.load_encoder(checkpoint, CPU)
    reference = transformers.WhisperModel.from_pretrained(checkpoint.directory).encoder
    extractor = transformers.WhisperFeatureExtractor(feature_size=checkpoint.config["num_mel_bins"])

    def pool_with_both(waveform):
        padded = extractor(waveform, sampling_rate=16000, return_tensors="pt").input_features
        states = reference(padded - padded.max() + 1.25, output_hidden_states=True).hidden_states
        # transformers applies the final layer norm to the last state, so it is not comparable.
        expected = [pool_statistics(state[0, : len(waveform) // 320]) for state in states[1:-1]]
        return encoder([torch.from_numpy(waveform)])["hidden"][0, :-1], torch.stack(expected)

    assert compute_relative_error(*pool_with_both(np.resize(waveforms[0], 480_000))) < 1e-3
    assert compute_relative_error(*pool_with_both(waveforms[0][:16000])) < 0.15


@pytest.mark.parametrize("is_stable", [False, True])
@pytest.mark.parametrize("kind", ["wav2vec2", "wavlm", "hubert"])
def test_wav2vec2_family_matches_transformers(kind, is_stable, tmp_path, waveforms):
    model = save_small_model(kind, tmp_path, do_stable_layer_norm=is_stable)
    samples = torch.from_numpy(waveforms[0] / waveforms[0].std())
    pooled = encoding.load_encoder(find_checkpoint(f"{tmp_path}:2"), CPU)([samples])
    states = model(samples[None], output_hidden_states=True).hidden_states
    torch.testing.assert_close(
        pooled["hidden"][0], torch.stack([pool_statistics(s[0]) for s in states[1:3]])
    )
    assert pooled["inner"].shape == (1, 2, 96)


@pytest.mark.parametrize("name", ["whisper-tiny", "wav2vec2-base:2"])
def test_embedding_is_invariant_to_batch_gain_and_dc_offset(name, waveforms):
    first, long = waveforms[0], np.resize(waveforms[1], 16000 * 31)
    batch = [first[:5], long, first / 50, np.zeros(99, "float32"), first + 0.1, *waveforms]
    batched, (unbatched,) = embed_waveforms(name, batch), embed_waveforms(name, [first])
    assert len(batched) == len(batch)
    assert np.isfinite(batched).all()
    for row in (2, 4, 5):
        assert compute_relative_error(batched[row], unbatched) < 1e-3
    assert compute_relative_error(batched[6], unbatched) > 0.05


def test_bfloat16_embedding_is_close_to_float32(waveforms, monkeypatch):
    expected = embed_waveforms("whisper-tiny:1", waveforms[:1])
    monkeypatch.setattr(devices, "get_compute_dtype", lambda device: torch.bfloat16)
    assert (
        0
        < compute_relative_error(embed_waveforms("whisper-tiny:1", waveforms[:1]), expected)
        < 0.02
    )


def test_embedding_cache_is_keyed_by_file_content(tmp_path, waveforms, monkeypatch):
    paths = [tmp_path / f"{index}.wav" for index in range(3)]
    for path, waveform in zip(paths, waveforms, strict=False):
        soundfile.write(path, waveform[::-1], 16000)
    first = embed_files(paths, "whisper-tiny", device=CPU).parts["inner"]
    monkeypatch.setattr(encoding, "load_encoder", None)
    cached = embed_files(
        [paths[2].rename(tmp_path / "new.wav"), paths[0]], "whisper-tiny", device=CPU
    )
    assert np.array_equal(cached.parts["inner"], first[:, [2, 0]])


def test_local_checkpoint_is_pinned_by_weight_hash(tmp_path):
    directory = tmp_path / "me@home"
    save_small_model("hubert", directory)
    pinned = str(find_checkpoint(str(directory)))
    assert str(find_checkpoint(pinned)) == pinned
    save_small_model("hubert", directory)
    with pytest.raises(SercoreError, match="do not match revision"):
        find_checkpoint(pinned)


def mock_hub(monkeypatch, remote_directory, snapshot_directory):
    """Serve `remote_directory` as every repository. Set the result's `is_offline` to disconnect."""
    hub = Mock(is_offline=False)

    def download(repository, filename, revision):
        if not (path := snapshot_directory / filename).exists():
            if hub.is_offline:
                raise huggingface_hub.errors.LocalEntryNotFoundError("offline")
            if not (remote_directory / filename).exists():
                raise huggingface_hub.errors.RemoteEntryNotFoundError("404", response=Mock())
            path.symlink_to(remote_directory / filename)
        return str(path)

    snapshot_directory.mkdir()
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return hub


@pytest.mark.parametrize("kind", ["whisper", "wavlm"])
def test_sharded_checkpoint_loads_without_preprocessor_config(
    kind, tmp_path, waveforms, monkeypatch
):
    model, single, sharded = make_small_model(kind), tmp_path / "single", tmp_path / "sharded"
    model.save_pretrained(single)
    model.save_pretrained(sharded, max_shard_size="30KB")
    shards = sorted(sharded.glob("*.safetensors"))
    assert len(shards) > 2
    expected = embed_waveforms(single, waveforms[:1])
    np.testing.assert_array_equal(embed_waveforms(sharded, waveforms[:1]), expected)
    for directory in (single, sharded):
        hub = mock_hub(monkeypatch, directory, tmp_path / f"{kind}-{directory.name}-commit")
        np.testing.assert_array_equal(embed_waveforms("owner/model", waveforms[:1]), expected)
        hub.is_offline = True
        assert find_checkpoint("owner/model").revision == f"{kind}-{directory.name}-commit"

    sha256 = hashlib.sha256((single / "model.safetensors").read_bytes()).hexdigest()
    assert find_checkpoint(str(single)).revision == sha256
    pinned = str(find_checkpoint(str(sharded)))
    shards[-1].write_bytes(shards[0].read_bytes())
    with pytest.raises(SercoreError, match="do not match revision"):
        find_checkpoint(pinned)
    shards[-1].unlink()
    with pytest.raises(SercoreError, match=f"lacks {shards[-1].name}"):
        find_checkpoint(str(sharded))


@pytest.mark.parametrize("weight_map", [{"a": "model.bin"}, {"a": "../a.safetensors"}, {}, None])
def test_invalid_shard_index_raises(tmp_path, weight_map):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(SercoreError, match=r"weight_map in|must list \.safetensors"):
        find_checkpoint(str(tmp_path))


def test_pickled_weights_raise_with_working_conversion_command(tmp_path, waveforms, monkeypatch):
    model, pickled = make_small_model("wavlm"), tmp_path / "Ann's model"
    model.save_pretrained(tmp_path / "expected")
    model.config.save_pretrained(pickled)
    torch.save(model.state_dict(), pickled / "pytorch_model.bin")
    with monkeypatch.context() as patch:
        patch.setattr(torch, "load", None)
        mock_hub(patch, pickled, tmp_path / "commit")
        with pytest.raises(SercoreError, match=r"(?s)Pickled weights.* owner/model converted$"):
            find_checkpoint("owner/model")
        with pytest.raises(SercoreError, match="Pickled weights") as raised:
            find_checkpoint(str(pickled))
    _, _, script, *arguments = shlex.split(str(raised.value).splitlines()[-1])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["-c", *arguments])
    exec(script, {})
    np.testing.assert_array_equal(
        embed_waveforms("./converted", waveforms[:1]), embed_waveforms("expected", waveforms[:1])
    )


def test_invalid_checkpoint_raises(tmp_path, monkeypatch):
    def assert_load_raises(name, message, error=SercoreError):
        with pytest.raises(error, match=message):
            encoding.load_encoder(find_checkpoint(str(name)), CPU)

    assert_load_raises("whisper", "not a directory, a Hub repository")
    assert_load_raises("whisper-tiny:5", "layers 1 to 4")
    assert_load_raises(tmp_path, "Pickled weights")
    save_small_model("wav2vec2", tmp_path)
    safetensors.torch.save_file({"x": torch.zeros(1)}, tmp_path / "model.safetensors")
    assert_load_raises(tmp_path, "lacks weights")
    (tmp_path / "model.safetensors").write_text("truncated")
    assert_load_raises(tmp_path, "Cannot read the weights")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert"}))
    assert_load_raises(tmp_path, "Unknown encoder model_type")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    assert_load_raises("whisper-tiny", "Could not fetch", UnavailableError)


def test_embeddings_match_format_1_reference_values(monkeypatch):
    """Detect preprocessing changes that would alter the predictions of saved models."""
    monkeypatch.setattr(encoding, "Whisper", partial(whisper.Whisper, is_exact=True))
    time = np.arange(24000) / 16000
    chirp = np.sin(2 * np.pi * 200 * time * (1 + time)) * np.sin(7 * time) ** 2 + 0.1
    chirp += np.random.default_rng(0).normal(0, 1e-3, len(time))
    waveform = chirp.astype(np.float32)
    references = {
        "whisper-tiny:2": [0.5595, 0.1494, 0.582, 0.1993, 0.07445, 0.0697, 0.07174, 0.07744],
        "wav2vec2-base:2": [0.09578, 0.1461, 0.1077, 0.1558, 0.08672, 0.07082, 0.05283, 0.04716],
    }
    for name, expected in references.items():
        encoder = encoding.load_encoder(find_checkpoint(name), CPU)
        (embedding,) = encoding.encode_waveforms(encoder, [waveform], device=CPU)
        actual = [
            np.abs(part).astype(float).reshape(4, -1).mean(axis=1) for part in embedding.values()
        ]
        np.testing.assert_allclose(np.ravel(actual), expected, rtol=0.005)


@pytest.mark.parametrize("name", ["whisper-tiny", "wav2vec2-base"])
def test_layer_range_matches_slice_of_all_layers(name, synthetic):
    full, subset = (
        embed_files(synthetic.path[:2], f"{name}:{layers}", device=CPU) for layers in ("3", "2-3")
    )
    assert str(subset.checkpoint).endswith(":2-3")
    np.testing.assert_array_equal(subset.parts["inner"], full.parts["inner"][1:])
    np.testing.assert_array_equal(
        subset.select_layer(3).parts["hidden"], full.select_layer(3).parts["hidden"]
    )


def test_int8_embedding_is_independent_of_the_thread_count(monkeypatch):
    monkeypatch.setattr(whisper, "get_weight_dtype", get_weight_dtype)
    checkpoint, embeddings = find_checkpoint("whisper-tiny:2"), []
    if get_weight_dtype(CPU) != torch.int8:
        pytest.skip("This CPU does not use int8.")
    waveform = torch.randn(16000, generator=torch.Generator().manual_seed(0))
    for thread_count in (1, 2):
        with limit_threads(thread_count), use_temporary_cache():
            embeddings.append(Whisper(checkpoint, CPU)([waveform])["hidden"])
    assert torch.equal(*embeddings)
