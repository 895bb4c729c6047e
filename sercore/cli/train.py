"""`sercore train`: fit a model on a corpus and save it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sercore.cli.settings import DEFAULT_PROFILE, resolve_command_settings
from sercore.cli.summary import describe_scores, describe_speaker_protocol
from sercore.inference.fitting import Trainer
from sercore.methods.model_card import MEASURED_ON, describe_pool
from sercore.methods.model_directory import save_model
from sercore.results.run import prepare_corpus
from sercore.utils.devices import select_device
from sercore.utils.paths import (
    lock_output_directory,
    require_empty_directory,
    require_writable_directory,
)


def train_model(
    names: Sequence[str],
    *,
    corrections: Path | None,
    share_speakers: bool,
    system: str,
    out: Path,
    device: str = "auto",
    profile: str | None = None,
    parameters: Mapping[str, Any] | None = None,
    seed: int | None = None,
    targets: str | None = None,
    label_source: str | None = None,
    classes: str | None = None,
    unlabelled: Sequence[str] = (),
) -> tuple[str, int]:
    """Fit `system` on the joined corpora `names`, and save it in the empty directory `out`.

    Returns a summary of the model card's scores, and the number of unreadable audio files.
    """
    settings = resolve_command_settings(
        system, profile=profile, parameters=parameters, seed=seed,
        targets=targets, label_source=label_source, uses_pool=True,
    )  # fmt: skip
    require_writable_directory(out)
    out = out.resolve() if out.is_symlink() else out
    require_writable_directory(out.absolute().parent)  # The model is written there and renamed.
    trainer = Trainer(
        system, settings, profile or DEFAULT_PROFILE, seed or 0, select_device(device)
    )
    with lock_output_directory(out):
        require_empty_directory(out)
        prepared = prepare_corpus(
            names,
            corrections=corrections,
            share_speakers=share_speakers or None,
            settings=settings,
            paper=None,
            classes=classes,
            needs_annotations=True,
        )
        if unlabelled:
            trainer.require_pool_support(prepared.clips)
            prepared = prepared.add_pool(unlabelled)
        source = prepared.corpus.source
        corrections_note = "" if corrections is None else ", with corrected labels"
        credit = f"{source.title}{corrections_note}. {source.credit}."
        model, _ = trainer.fit_model(prepared.clips, credit)
        save_model(model, out)
    card = model.card
    protocol = describe_speaker_protocol(share_speakers=not card["speakers_apart"])
    lines = [
        card["training_data"],
        describe_scores(card["measured"], f"{MEASURED_ON[card['measured_on']]}, {protocol}"),
        *([describe_pool(card)] if "pool" in card else []),
        f"The model is in {out}",
    ]
    return "\n".join(map(str, lines)), prepared.unreadable_count
