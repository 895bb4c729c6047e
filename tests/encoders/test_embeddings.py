import numpy as np
import pytest
import torch

from sercore.encoders import embeddings, encoding
from sercore.utils.cache import use_temporary_cache
from sercore.utils.paths import get_cache_directory


@pytest.fixture
def embed_files(monkeypatch):
    """Return `embed_files` with a mock encoder, and a list that grows with each encoded clip."""
    encoded = []

    def mock_encode(encoder, waveforms, *, device):
        for waveform in waveforms:
            encoded.append(waveform)
            samples = waveform[4000:4006].reshape(2, 3).astype(np.float16)
            yield {"hidden": samples, "inner": -samples}

    def embed(paths, noisy_paths=()):
        device = torch.device("cpu")
        result = embeddings.embed_files(
            paths, "whisper-tiny:2", device=device, noisy_paths=noisy_paths
        )
        return result.parts["inner"]

    monkeypatch.setattr(embeddings, "_SHARD_SIZE", 3)
    monkeypatch.setattr(encoding, "load_encoder", lambda checkpoint, device: None)
    monkeypatch.setattr(encoding, "encode_waveforms", mock_encode)
    return embed, encoded


def test_rows_do_not_depend_on_shards(embed_files, synthetic):
    (embed, encoded), paths = embed_files, synthetic.path[:5].tolist()
    with use_temporary_cache():
        clean = [embed([path]) for path in paths]
        noisy = [embed([], [path]) for path in paths[::-1]]
    with use_temporary_cache():
        encoded.clear()
        embed(paths[1::2], paths[:2])
        stacked = embed([*paths, paths[0]], paths[::-1])
    assert np.array_equal(stacked, np.hstack([*clean, clean[0], *noisy]))
    assert len(encoded) == 10


@pytest.mark.parametrize("kept_bytes", [0, 20, -2])
def test_only_corrupt_shard_is_recomputed(embed_files, synthetic, kept_bytes):
    (embed, encoded), paths = embed_files, synthetic.path[:6]
    with use_temporary_cache():
        expected = np.array(embed(paths))
        shard = next(get_cache_directory().glob("embeddings/*/*.safetensors"))
        shard.write_bytes(shard.read_bytes()[:kept_bytes] + b"\xff\xff"[: abs(kept_bytes)])
        assert np.array_equal(embed(paths), expected)
    assert len(encoded) == 9
