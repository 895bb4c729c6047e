"""Loss functions. Each maps logits `(batch, n_outputs)` and targets to the batch mean.

Targets are class indices `(batch,)` or soft labels `(batch, n_classes)`, unless stated otherwise.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from sercore.errors import SercoreError

type Loss = Callable[[Tensor, Tensor], Tensor]
"""Maps logits `(batch, n_outputs)` and targets to a scalar tensor."""


def compute_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Compute cross-entropy against class indices `(batch,)` or weights `(batch, n_classes)`."""
    return functional.cross_entropy(logits, targets)


def compute_kl_divergence(logits: Tensor, soft_labels: Tensor) -> Tensor:
    """Compute KL(soft_labels ‖ prediction) in nats, the loss of MCIL's interaction stage.

    Examples
    --------
    >>> compute_kl_divergence(torch.zeros(1, 2), torch.tensor([[1.0, 0.0]]))
    tensor(0.6931)
    """
    return functional.kl_div(logits.log_softmax(dim=1), soft_labels, reduction="batchmean")


@dataclass(frozen=True, kw_only=True)
class MultiTaskLoss:
    """The loss of Emoception's model 2: `emotion_loss` + `weight` × auxiliary cross-entropy.

    The last two logits are the auxiliary task's: the class `neutral_index`, then all the rest.
    """

    neutral_index: int
    weight: float = 0.5
    emotion_loss: Loss = compute_cross_entropy

    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor:
        if targets.is_floating_point():
            neutral = targets[:, self.neutral_index]
            auxiliary_targets = torch.stack([neutral, targets.sum(dim=1) - neutral], dim=1)
        else:
            auxiliary_targets = (targets != self.neutral_index).long()
        main = self.emotion_loss(logits[:, :-2], targets)
        auxiliary = compute_cross_entropy(logits[:, -2:], auxiliary_targets)
        return main + self.weight * auxiliary


def compute_squared_hinge(logits: Tensor, targets: Tensor) -> Tensor:
    """Compute the one-vs-rest squared hinge loss of a linear SVM, or its mean under soft labels.

    Examples
    --------
    >>> compute_squared_hinge(torch.tensor([[2.0, 0.5]]), torch.tensor([0]))
    tensor(2.2500)
    """
    labels = convert_to_soft_labels(targets, logits.shape[1])
    positive, negative = (1 - logits).relu().square(), (1 + logits).relu().square()
    return (labels * positive + (1 - labels) * negative).sum(dim=1).mean()


def compute_centre_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    """Compute cross-entropy plus the distance to the class centres, weighted by the targets.

    `outputs` has shape `(batch, 2 * n_classes)`: the logits, then the distance to each centre.
    """
    logits, distances = outputs.chunk(2, dim=1)
    labels = convert_to_soft_labels(targets, logits.shape[1])
    return compute_cross_entropy(logits, targets) + (labels * distances).sum(dim=1).mean()


def compute_binary_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Compute binary cross-entropy against multi-label targets `(batch, n_classes)`."""
    return functional.binary_cross_entropy_with_logits(logits, targets)


def convert_to_soft_labels(targets: Tensor, num_classes: int) -> Tensor:
    """One-hot encode class indices `(batch,)`. Soft labels are returned unchanged.

    Examples
    --------
    >>> convert_to_soft_labels(torch.tensor([1]), 3)
    tensor([[0., 1., 0.]])
    """
    if targets.is_floating_point():
        return targets
    return (targets.unsqueeze(1) == torch.arange(num_classes, device=targets.device)).float()


def prepare_loss(
    loss: Loss, *, num_classes: int, has_soft_labels: bool, device: torch.device
) -> Loss:
    """Return a user's `loss` on `device`, after testing it on a batch of `num_classes` logits."""
    if isinstance(loss, nn.Module):
        if any(parameter.requires_grad for parameter in loss.parameters()):
            raise SercoreError("loss has trainable parameters; only the network's are optimised.")
        loss = copy.deepcopy(loss).to(device)
    targets = torch.arange(num_classes + 1, device=device) % num_classes
    logits = torch.linspace(-1, 1, len(targets) * num_classes, device=device)
    logits = logits.view(-1, num_classes).requires_grad_()
    if has_soft_labels:
        targets = convert_to_soft_labels(targets, num_classes)
    kind = "soft labels" if has_soft_labels else "class indices"
    batch = f"logits of shape {tuple(logits.shape)} and {kind} of shape {tuple(targets.shape)}"
    try:
        with torch.random.fork_rng([]), torch.enable_grad():
            value: object = loss(logits, targets)
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        raise SercoreError(f"loss failed on {batch}: {error}") from error
    if not isinstance(value, Tensor) or value.ndim:
        actual = (
            f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        )
        raise SercoreError(f"loss must return a scalar tensor, such as a mean, not {actual}.")
    if not value.requires_grad or not value.isfinite():
        raise SercoreError(f"loss must be finite and differentiable, but is {value} on {batch}.")
    return loss
