"""Both papers as ordinary eager PyTorch loops in float32, on sercore's layers and weights."""

import copy
from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from sercore.audio.windowing import flip_window
from sercore.corpora.splits import ClaritySplit
from sercore.metrics import compute_unweighted_accuracy
from sercore.models.emoception import Emoception
from sercore.models.inception import PooledBranch
from sercore.models.member import FineTuneClassifier, split_backbone
from sercore.tables import encode_labels
from sercore.training import TrainingConfig


class Member(nn.Module):
    """An ImageNet network with its lower layers frozen."""

    def __init__(self, name: str, example: Tensor, num_classes: int) -> None:
        super().__init__()
        self.frozen, layers = split_backbone(name, "middle")
        self.frozen.requires_grad_(False)
        num_features = layers(self.frozen(example).permute(0, 3, 1, 2)).shape[1]
        self.classifier = FineTuneClassifier(
            layers, num_features=num_features, num_classes=num_classes
        )

    def forward(self, spectrograms: Tensor) -> Tensor:
        return self.classifier(self.frozen.eval()(spectrograms))


class TextbookEmoception(nn.Module):
    """A copy of `network` that pools before it projects, as Inception-v4 is written."""

    def __init__(self, network: Emoception) -> None:
        super().__init__()
        self.network = copy.deepcopy(network)
        for branch in self.network.modules():
            if isinstance(branch, PooledBranch):
                branch[0], branch[1] = branch[1], branch[0]

    def forward(self, spectrograms: Tensor) -> Tensor:
        images = self.network.standardise(spectrograms).squeeze(1).unsqueeze(1)
        return self.network.forward_head(self.network.body(images).mean(dim=(2, 3)))


@torch.no_grad()
def compute_logits(network: nn.Module, inputs: Tensor) -> Tensor:
    network.eval()
    return torch.cat([network(batch) for batch in inputs.split(32)])


def train_network(
    network: nn.Module,
    inputs: Tensor,
    targets: Tensor,
    validation: Tensor,
    config: TrainingConfig,
    loss: Callable[[Tensor, Tensor], Tensor] = functional.cross_entropy,
) -> list[float]:
    """Return each epoch's mean loss. Every epoch ends with a validation pass, as in sercore."""
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    optimiser = (
        torch.optim.Adam(weights, config.learning_rate, weight_decay=config.weight_decay)
        if config.optimiser == "adam"
        else torch.optim.Adadelta(weights, config.learning_rate, rho=0.95)
    )
    step_count, history = -(-len(inputs) // config.batch_size), []
    first_rate, final_rate = config.compute_learning_rates(2)
    decay = (final_rate / first_rate) ** (1 / (step_count * config.epochs))
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimiser, decay)
    rng = np.random.default_rng(0)  # The order of clips in sercore, for a comparable loss.
    for _ in range(config.epochs):
        network.train()
        losses = []
        for batch in torch.from_numpy(rng.permutation(len(inputs))).tensor_split(step_count):
            batch_loss = loss(network(inputs[batch]), targets[batch])
            optimiser.zero_grad()
            batch_loss.backward()
            optimiser.step()
            schedule.step()
            losses.append(batch_loss.detach())
        compute_logits(network, validation)
        history.append(torch.stack(losses).mean().item())
    return history


def run_mcil(
    names: list[str],
    spectrograms: NDArray[np.float32],
    splits: list[ClaritySplit],
    configs: tuple[TrainingConfig, TrainingConfig],
    device: torch.device,
) -> float:
    """Return the members' mean UA on D3 after interaction."""
    torch.manual_seed(0)
    inputs, y_true, y_pred = torch.tensor(spectrograms), [], []

    def select_inputs(clips: pd.DataFrame) -> Tensor:
        return inputs[clips.index.tolist()].to(device)

    for split in splits:
        num_classes, validation = len(split.emotions), select_inputs(split.validation)
        members = [Member(name, inputs[:1], num_classes).to(device) for name in names]
        labels = torch.tensor(encode_labels(split.d1, split.emotions), device=device)
        flipped = torch.tensor(np.stack([*map(flip_window, spectrograms[split.d1.index])]))
        doubled_d1 = torch.cat([select_inputs(split.d1), flipped.to(device)])
        for member in members:
            train_network(member, doubled_d1, labels.repeat(2), validation, configs[0])
        votes = torch.stack(
            [compute_logits(member, select_inputs(split.d2)).argmax(dim=1) for member in members]
        )
        soft_labels = functional.one_hot(votes, num_classes).float().mean(dim=0)
        for member in members:
            # Against soft labels, cross-entropy has the gradient of the KL divergence.
            train_network(member, select_inputs(split.d2), soft_labels, validation, configs[1])
            y_pred += compute_logits(member, select_inputs(split.d3)).argmax(dim=1).tolist()
            y_true += encode_labels(split.d3, split.emotions).tolist()
    return compute_unweighted_accuracy(y_true, y_pred)
