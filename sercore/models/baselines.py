"""The baseline networks of the MCIL and Emoception papers.

Each follows the design of the paper that it cites. The layer sizes are this package's.
"""

import math

import torch
from torch import Tensor, nn

from sercore.models.base import Classifier
from sercore.models.layers import (
    Attention,
    BandNorm,
    BidirectionalRNN,
    ConvFrontend,
    LinearHeadClassifier,
    make_conv_block,
    make_max_pool,
)

SYMBOL_COUNT = 128
"""Vocabulary size of `PhonemeCnn`. Symbol IDs start at 1; 0 is padding or out of vocabulary."""


class LinearSvm(Classifier):
    """A linear layer on standardised features, which is a linear SVM under a hinge loss.

    Maps deep spectrum features `(batch, bands)` to margins `(batch, num_classes)`.

    References
    ----------
    Cummins et al., "An Image-based Deep Spectrum Feature Representation for the Recognition of
    Emotional Speech".
    """

    def __init__(self, *, num_classes: int, bands: int) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.standardise = nn.BatchNorm1d(bands, affine=False)
        self.head = nn.Linear(bands, num_classes)
        nn.init.zeros_(self.head.weight)

    def forward_features(self, inputs: Tensor) -> Tensor:
        return self.standardise(inputs)

    def forward_head(self, features: Tensor) -> Tensor:
        return self.head(features / features.shape[1] ** 0.25)


class AttentionPooling(LinearHeadClassifier):
    """Parallel time and frequency kernels, four convolutions, and attention pooling.

    Maps `(batch, bands, frames)` to embeddings `(batch, 80)` and logits `(batch, num_classes)`.

    References
    ----------
    Li, Song, McLoughlin, Guo and Dai, "An Attention Pooling Based Representation Learning Method
    for Speech Emotion Recognition", Interspeech 2018.
    """

    def __init__(self, *, num_classes: int, bands: int) -> None:
        super().__init__(80, num_classes)
        self.standardise = BandNorm(bands)
        self.branches = nn.ModuleList(
            make_conv_block(1, 16, kernel, stride=2) for kernel in [(3, 11), (9, 3)]
        )
        self.body = nn.Sequential(
            make_max_pool(), make_conv_block(32, 32), make_max_pool(), make_conv_block(32, 48),
            make_max_pool(), make_conv_block(48, 64), make_conv_block(64, 80),
        )  # fmt: skip
        self.attention = Attention(80)

    def forward_features(self, inputs: Tensor) -> Tensor:
        images = self.standardise(inputs)
        feature_maps = self.body(torch.cat([layer(images) for layer in self.branches], dim=1))
        return self.attention(feature_maps.flatten(2).transpose(1, 2))


class Capsules(nn.Module):
    """A capsule layer with three iterations of dynamic routing.

    Maps `(batch, n_inputs, in_features)` to `(batch, num_capsules, 16)`.

    References
    ----------
    Sabour, Frosst and Hinton, "Dynamic Routing Between Capsules", NIPS 2017.
    """

    def __init__(self, in_features: int, num_capsules: int) -> None:
        super().__init__()
        self.projection = nn.Sequential(
            nn.Linear(in_features, num_capsules * 16), nn.Unflatten(2, (num_capsules, 16))
        )

    def forward(self, capsules: Tensor) -> Tensor:
        predictions = self.projection(squash_capsules(capsules)).float()
        routing_logits = torch.zeros_like(predictions[..., :1])
        for _ in range(3):
            coupling = routing_logits.softmax(dim=2)
            outputs = squash_capsules((coupling * predictions).sum(dim=1, keepdim=True))
            routing_logits = routing_logits + (outputs * predictions).sum(dim=3, keepdim=True)
        return outputs.squeeze(1)


def squash_capsules(vectors: Tensor) -> Tensor:
    """Rescale each vector along the last axis from norm n to norm n² / (1 + n²).

    Examples
    --------
    >>> squash_capsules(torch.tensor([0.0, 3.0]))
    tensor([0.0000, 0.9000])
    """
    squared_norm = vectors.square().sum(dim=-1, keepdim=True)
    return vectors * (squared_norm + 1e-8).sqrt() / (1 + squared_norm)


class CapsuleGru(LinearHeadClassifier):
    """A CNN, followed by a capsule layer and a bidirectional GRU in parallel.

    Maps `(batch, bands, frames)` to embeddings `(batch, 384)` and logits `(batch, num_classes)`.

    References
    ----------
    Wu et al., "Speech Emotion Recognition Using Capsule Networks", ICASSP 2019.
    """

    def __init__(self, *, num_classes: int, bands: int) -> None:
        super().__init__(8 * 16 + 256, num_classes)
        self.frontend = ConvFrontend(bands)
        self.primary = nn.Linear(self.frontend.out_features, 8 * 16)
        self.capsules = Capsules(16, 8)
        self.gru = BidirectionalRNN(nn.GRU, self.frontend.out_features)

    def forward_features(self, inputs: Tensor) -> Tensor:
        sequence = self.frontend(inputs)
        routed = self.capsules(self.primary(sequence).reshape(len(sequence), -1, 16))
        return torch.cat([routed.flatten(1), self.gru(sequence).mean(dim=1)], dim=1)


class CentreLossNetwork(LinearHeadClassifier):
    """A CNN and a bidirectional GRU, with a learned centre per class in the embedding space.

    Maps `(batch, bands, frames)` to embeddings `(batch, 64)` and outputs
    `(batch, 2 * num_classes)`: the logits, then the mean squared distance to each centre.

    References
    ----------
    Dai, Wu, Li, Wu, Jia and Meng, "Learning Discriminative Features from Spectrograms Using Center
    Loss for Speech Emotion Recognition", ICASSP 2019.
    """

    def __init__(self, *, num_classes: int, bands: int) -> None:
        super().__init__(64, num_classes)
        self.frontend = ConvFrontend(bands)
        self.gru = BidirectionalRNN(nn.GRU, self.frontend.out_features)
        self.dense = nn.Sequential(nn.Linear(self.gru.out_features, 64), nn.LeakyReLU())
        self.centres = nn.Parameter(torch.zeros(num_classes, 64))

    def forward_features(self, inputs: Tensor) -> Tensor:
        return self.dense(self.gru(self.frontend(inputs)).mean(dim=1))

    def forward_head(self, features: Tensor) -> Tensor:
        distances = (features.unsqueeze(1) - self.centres).square().mean(dim=2)
        return torch.cat([self.head(features).float(), distances], dim=1)


class AttentiveLstm(LinearHeadClassifier):
    """A CNN, a bidirectional LSTM, and attention pooling over time.

    Maps `(batch, bands, frames)` to embeddings `(batch, 256)` and logits `(batch, num_classes)`.

    References
    ----------
    Ando, Masumura, Kamiyama, Kobashikawa and Aono, "Speech Emotion Recognition Based on Multi-Label
    Emotion Existence Model", Interspeech 2019.
    """

    def __init__(self, *, num_classes: int, bands: int) -> None:
        super().__init__(256, num_classes)
        frontend = ConvFrontend(bands)
        self.body = nn.Sequential(
            frontend, BidirectionalRNN(nn.LSTM, frontend.out_features), Attention(256)
        )

    def forward_features(self, inputs: Tensor) -> Tensor:
        return self.body(inputs)


class Recurrent(LinearHeadClassifier):
    """A two-layer bidirectional LSTM over the frames, with mean pooling over time.

    Maps `(batch, bands, frames)` to embeddings `(batch, 256)` and logits `(batch, num_classes)`.

    References
    ----------
    Lee and Tashev, "High-level Feature Representation Using Recurrent Neural Network for Speech
    Emotion Recognition", Interspeech 2015.
    """

    def __init__(self, *, num_classes: int, bands: int) -> None:
        super().__init__(256, num_classes)
        self.standardise = nn.BatchNorm1d(bands, affine=False)
        self.lstm = BidirectionalRNN(nn.LSTM, bands, num_layers=2)

    def forward_features(self, inputs: Tensor) -> Tensor:
        return self.lstm(self.standardise(inputs).transpose(1, 2)).mean(dim=1)


class CnnLstm(LinearHeadClassifier):
    """A CNN and a bidirectional LSTM, with mean pooling over time.

    Maps `(batch, bands, frames)` to embeddings `(batch, 256)` and logits `(batch, num_classes)`.

    References
    ----------
    Satt, Rozenberg and Hoory, "Efficient Emotion Recognition from Speech Using Deep Learning on
    Spectrograms", Interspeech 2017.
    """

    def __init__(self, *, num_classes: int, bands: int) -> None:
        super().__init__(256, num_classes)
        self.frontend = ConvFrontend(bands)
        self.lstm = BidirectionalRNN(nn.LSTM, self.frontend.out_features)

    def forward_features(self, inputs: Tensor) -> Tensor:
        return self.lstm(self.frontend(inputs)).mean(dim=1)


class PhonemeCnn(LinearHeadClassifier):
    """A multi-channel CNN with four kernel sizes on the spectrogram and four on the phonemes.

    Maps `(batch, bands, frames)` to embeddings `(batch, 256)` and logits `(batch, num_classes)`.
    The last of the `bands` rows holds symbol IDs from 0 to `SYMBOL_COUNT`.

    References
    ----------
    Yenigalla, Kumar, Tripathi, Singh, Kar and Vepa, "Speech Emotion Recognition Using Spectrogram &
    Phoneme Embedding", Interspeech 2018.
    """

    def __init__(self, *, num_classes: int, bands: int) -> None:
        super().__init__(256, num_classes)
        self.standardise = BandNorm(bands - 1)
        self.spectrogram_branches = nn.ModuleList(
            nn.Sequential(make_conv_block(1, 32, (size, size), stride=4), nn.MaxPool2d((4, 1)))
            for size in (5, 9, 13, 17)
        )
        self.symbol_embedding = nn.Linear(SYMBOL_COUNT, 32, bias=False)
        self.phoneme_branches = nn.ModuleList(nn.Conv1d(32, 32, size) for size in (3, 5, 7, 9))
        pooled_bands = math.ceil((bands - 1) / 4) // 4
        self.dense = nn.Sequential(
            nn.Linear(4 * 32 * (pooled_bands + 1), 256), nn.BatchNorm1d(256), nn.ReLU()
        )

    def forward_features(self, inputs: Tensor) -> Tensor:
        images, symbol_ids = self.standardise(inputs[:, :-1]), inputs[:, -1].unsqueeze(2)
        one_hot = symbol_ids == torch.arange(1, SYMBOL_COUNT + 1, device=inputs.device)
        phonemes = self.symbol_embedding(one_hot.float()).transpose(1, 2)
        acoustic = [layer(images).amax(dim=3).flatten(1) for layer in self.spectrogram_branches]
        phonetic = [layer(phonemes).relu().amax(dim=2) for layer in self.phoneme_branches]
        return self.dense(torch.cat(acoustic + phonetic, dim=1))
