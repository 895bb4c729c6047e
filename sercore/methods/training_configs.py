"""Each method's training configuration, at a profile's settings."""

from sercore.config import Settings
from sercore.training import TrainingConfig


def make_precise_config(settings: Settings) -> TrainingConfig:
    """Return the configuration of MCIL's stage 1, which trains on precise labels."""
    return TrainingConfig(
        optimiser="adam",
        batch_size=16,
        learning_rate=settings.learning_rate,
        final_learning_rate=settings.learning_rate * settings.learning_rate_decay,
        epochs=settings.precise_epochs,
    )


def make_interaction_config(settings: Settings) -> TrainingConfig:
    """Return the configuration of MCIL's stage 3, which trains on soft pseudo-labels."""
    return TrainingConfig(
        optimiser="adam",
        batch_size=16,
        learning_rate=settings.interaction_learning_rate,
        final_learning_rate=settings.interaction_learning_rate * settings.learning_rate_decay,
        epochs=settings.interaction_epochs,
        weight_decay=5e-4,
        tolerance=1e-4,
    )


def make_emoception_config(settings: Settings) -> TrainingConfig:
    """Return the configuration of Emoception and its ablations."""
    return TrainingConfig(
        optimiser="adadelta",
        learning_rate=1.0,
        final_learning_rate=settings.final_adadelta_rate,
        epochs=settings.epochs,
        batch_size=settings.batch_size,
        keep_best=True,
    )


def make_baseline_config(
    *, epochs: int, batch_size: int, weight_decay: float = 0.0
) -> TrainingConfig:
    """Return the configuration of both papers' baselines."""
    return TrainingConfig(
        optimiser="adam",
        learning_rate=1e-3,
        final_learning_rate=1e-4,
        epochs=epochs,
        batch_size=batch_size,
        weight_decay=weight_decay,
        keep_best=True,
    )
