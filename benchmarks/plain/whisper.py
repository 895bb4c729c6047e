"""Predict with transformers: `python -m benchmarks.plain.whisper WEIGHTS HEAD DIRECTORY`."""

import sys
from pathlib import Path

import librosa
import numpy as np
import torch
from numpy.typing import NDArray
from transformers import WhisperFeatureExtractor, WhisperModel


@torch.inference_mode()
def embed_files(weights: str, paths: list[str]) -> NDArray[np.float32]:
    """Pad each clip to 30 s, and pool each layer's mean and std over the unpadded frames."""
    encoder, rows = WhisperModel.from_pretrained(weights).encoder, []
    extractor = WhisperFeatureExtractor(feature_size=encoder.config.num_mel_bins)
    for path in paths:
        samples, _ = librosa.load(path, sr=16000)
        inputs = extractor(samples, sampling_rate=16000, return_tensors="pt").input_features
        layers = encoder(inputs, output_hidden_states=True).hidden_states[1:]
        frames = torch.cat(layers)[:, : len(samples) // 320]
        rows.append(torch.cat([frames.mean(dim=1), frames.std(dim=1)], dim=1).flatten())
    return torch.stack(rows).numpy()


if __name__ == "__main__":
    head, files = np.load(sys.argv[2]), sorted(map(str, Path(sys.argv[3]).iterdir()))
    scores = embed_files(sys.argv[1], files) @ head["weights"] + head["bias"]
    print("path,predicted")
    for file, emotion in zip(files, head["emotions"][scores.argmax(axis=1)], strict=True):
        print(f"{file},{emotion}")
