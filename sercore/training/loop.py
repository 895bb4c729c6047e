"""The training loop."""

import copy
import math
from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from sercore.errors import SercoreError
from sercore.losses import Loss, convert_to_soft_labels
from sercore.metrics import compute_unweighted_accuracy
from sercore.models.base import Classifier
from sercore.training.config import Augmentation, TrainingConfig
from sercore.training.datasets import Dataset, WindowLoader
from sercore.training.outputs import run_inference
from sercore.utils import devices


def run_epochs(
    network: Classifier,
    training: Dataset,
    validation: Dataset,
    loss: Loss,
    config: TrainingConfig,
    seed: int,
    device: torch.device,
) -> pd.DataFrame:
    """Train `network` in place on `device`; return each `epoch`'s `loss` and `validation_ua`."""
    rng = np.random.default_rng(seed)
    training_loader, validation_loader = (
        WindowLoader(dataset.inputs, dataset.rows, device) for dataset in (training, validation)
    )
    # Batch normalisation needs at least 2 clips in every batch.
    clip_count = len(training.rows)
    step_count = min(math.ceil(clip_count / config.batch_size), clip_count // 2)
    rates = config.compute_learning_rates(config.epochs * step_count)
    total_loss = torch.zeros((), device=device)
    run_step = _make_step(network, loss, config, total_loss)
    history: list[dict[str, float]] = []
    best_state = network.state_dict()
    for epoch, epoch_rates in enumerate(rates.reshape(-1, step_count), start=1):
        network.train()
        total_loss.zero_()
        batches = training_loader.iterate_shuffled(training.targets, step_count, rng)
        for rate, batch in zip(epoch_rates.tolist(), batches, strict=True):
            run_step(rate, *_augment_batch(config.augment, network.num_classes, *batch))
        logits, _ = run_inference(network, validation_loader)
        if not total_loss.isfinite():
            raise SercoreError(
                f"The loss diverged in epoch {epoch}, with learning_rate={config.learning_rate}. "
                "Lower the learning rate."
            )
        predicted = logits[:, : network.num_classes].argmax(dim=1).cpu().numpy()
        score = compute_unweighted_accuracy(validation.targets, predicted)
        if config.keep_best and all(score >= row["validation_ua"] for row in history):
            best_state = copy.deepcopy(network.state_dict())
        history.append(
            {"epoch": epoch, "loss": total_loss.item() / clip_count, "validation_ua": score}
        )
        loss_changes = np.abs(np.diff([row["loss"] for row in history[-4:]]))
        if len(loss_changes) == 3 and loss_changes.max() < config.tolerance:
            break
    if config.keep_best:
        network.load_state_dict(best_state)
    return pd.DataFrame(history)


def _make_step(
    network: Classifier, loss: Loss, config: TrainingConfig, total_loss: Tensor
) -> Callable[[float, Tensor, Tensor, Tensor], None]:
    """Return a function that trains on a batch at a learning rate, and adds to `total_loss`."""
    device = total_loss.device
    optimiser = _make_optimiser(network, config)
    scaler = torch.amp.GradScaler(enabled=devices.get_compute_dtype(device) == torch.float16)
    rate_ratios = [group["lr"] / config.learning_rate for group in optimiser.param_groups]

    def update_weights(windows: Tensor, clip_indices: Tensor, targets: Tensor) -> None:
        with devices.enable_mixed_precision(device):
            embeddings = network.forward_features(windows)
        embeddings = _average_by_clip(embeddings, clip_indices, len(targets))
        with devices.enable_mixed_precision(device):
            logits = network.forward_head(embeddings)
        batch_loss = loss(logits.float(), targets)
        scaler.scale(batch_loss).backward()
        scaler.step(optimiser)
        scaler.update()
        optimiser.zero_grad()
        total_loss.add_(batch_loss.detach(), alpha=len(targets))

    def run_step(learning_rate: float, *batch: Tensor) -> None:
        for group, ratio in zip(optimiser.param_groups, rate_ratios, strict=True):
            group["lr"] = learning_rate * ratio
        update_weights(*batch)

    return run_step


def _make_optimiser(network: nn.Module, config: TrainingConfig) -> torch.optim.Optimizer:
    parameters, rate, decay = list(network.parameters()), config.learning_rate, config.weight_decay
    if callable(config.optimiser):
        options = {"weight_decay": decay} if decay else {}
        optimiser = config.optimiser(parameters, lr=rate, **options)
        if not isinstance(optimiser, torch.optim.Optimizer):
            raise SercoreError(
                f"optimiser must return a torch.optim.Optimizer, not {type(optimiser).__name__}."
            )
        return optimiser
    if config.optimiser == "adadelta":  # It has no fused implementation; foreach is the fastest.
        return torch.optim.Adadelta(parameters, rate, rho=0.95, weight_decay=decay, foreach=True)
    adam = torch.optim.AdamW if config.optimiser == "adamw" else torch.optim.Adam
    return adam(parameters, rate, weight_decay=decay, fused=True)


def _augment_batch(
    augment: Augmentation | None,
    num_classes: int,
    windows: Tensor,
    clip_indices: Tensor,
    targets: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Apply `augment` with a soft label per window, and average the returned labels by clip."""
    if augment is None:
        return windows, clip_indices, targets
    labels = convert_to_soft_labels(targets, num_classes)[clip_indices]
    match augment(windows, labels):
        case (Tensor() as augmented, Tensor() as new_labels) if (
            augmented.shape[:1] == windows.shape[:1] and new_labels.shape == labels.shape
        ):
            return augmented, clip_indices, _average_by_clip(new_labels, clip_indices, len(targets))
    raise SercoreError(
        f"augment must return a pair of tensors: {len(windows)} windows, and targets of shape "
        f"{tuple(labels.shape)}."
    )


def _average_by_clip(embeddings: Tensor, clip_indices: Tensor, clip_count: int) -> Tensor:
    """`pool_windows` as a matrix product, whose kernels do not depend on each clip's length."""
    if len(embeddings) == clip_count:
        return embeddings
    is_member = clip_indices == torch.arange(clip_count, device=embeddings.device).unsqueeze(1)
    weights = is_member / is_member.sum(dim=1, keepdim=True)
    return (weights @ embeddings.flatten(1).float()).unflatten(1, embeddings.shape[1:])
