"""`sercore evaluate`: cross-validate a system, or test it on another corpus."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd

from sercore.cli.settings import DEFAULT_PROFILE, resolve_command_settings
from sercore.cli.summary import describe_evaluation, describe_speaker_protocol
from sercore.config import Settings
from sercore.corpora import compute_fingerprint
from sercore.corpora.classes import format_classes
from sercore.corpora.pool import drop_pool_rows, mark_pool_rows
from sercore.corpora.splits import get_test_split, make_cross_corpus_fold
from sercore.evaluation import (
    cross_validate,
    make_evaluation_folds,
    summarise_predictions,
    summarise_votes,
)
from sercore.methods.registry import get_system_spec
from sercore.results.records import (
    EVALUATION_RECORD,
    FORMAT,
    METRICS_FILE,
    PREDICTIONS_FILE,
    TIED_PREDICTIONS_FILE,
    ResultKey,
    describe_evaluation_options,
    make_evaluation_record,
    make_label,
)
from sercore.results.run import PreparedCorpus, prepare_corpus
from sercore.results.writer import ResultWriter
from sercore.subgroups import get_groups, summarise_groups
from sercore.utils.devices import describe_compute_environment, select_device
from sercore.utils.paths import lock_output_directory, require_writable_directory


def evaluate_corpus(
    names: Sequence[str],
    *,
    test: str | None,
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
    by: Sequence[str] = (),
) -> tuple[str, int]:
    """Evaluate `system` on the joined corpora `names`, and write the results to `out`.

    Returns a summary of the scores, and the number of unreadable audio files.
    """
    spec = get_system_spec(system)
    settings = resolve_command_settings(
        system, profile=profile, parameters=parameters, seed=seed,
        targets=targets, label_source=label_source, uses_pool=bool(unlabelled),
    )  # fmt: skip
    require_writable_directory(out)
    compute_device = select_device(device)
    prepared = prepare_corpus(
        [*names, test] if test else names,
        corrections=corrections,
        share_speakers=share_speakers,
        settings=settings,
        paper=spec.paper,
        classes=classes,
        needs_annotations=True,
    )
    if unlabelled:
        spec.create(prepared.make_experiment(compute_device)).require_pool_support()
        prepared = prepared.add_pool(unlabelled)
    source, experiment = prepared.corpus.source, prepared.make_experiment(compute_device)
    estimator, corpus_clips = spec.create(experiment, seed or 0), drop_pool_rows(prepared.clips)
    options = {"profile": profile or DEFAULT_PROFILE, "seed": seed or 0} if spec.paper else {}
    defaults = resolve_command_settings(system, profile=profile, uses_pool=bool(unlabelled))
    options |= _list_optional_inputs(prepared, defaults=defaults, classes=classes)
    inputs = {
        "corpus": source.name,
        "fingerprint": compute_fingerprint(corpus_clips),
        "tested_on_last_corpus": bool(test),
        "speakers_shared": share_speakers,
        "system": system,
        **options,
        **estimator.describe(),
    }
    label = make_label(
        source.title,
        inputs.get("profile"),
        *["cross-corpus"] * bool(test),
        *describe_evaluation_options(inputs),
        is_corrected=corrections is not None,
        share_speakers=share_speakers,
    )
    environment = describe_compute_environment(compute_device)
    record = make_evaluation_record(inputs) | {"label": label, "arithmetic": environment}
    with lock_output_directory(out):
        outputs = METRICS_FILE, PREDICTIONS_FILE, TIED_PREDICTIONS_FILE
        writer = ResultWriter(out, EVALUATION_RECORD, record, corpus_clips, outputs=outputs)
        if test:
            clips, test_corpus = experiment.clips, prepared.corpus.read_rows().corpus.iloc[-1]
            folds = [make_cross_corpus_fold(clips, clips.corpus == test_corpus)]
        else:
            folds = make_evaluation_folds(estimator)
        for column in by:  # Raises before training.
            get_groups(pd.concat(fold.test.assign(fold=fold.number) for fold in folds), column)
        result = cross_validate(estimator, folds)
        predictions = result.predictions
        metrics = summarise_predictions(predictions)
        if vote_metrics := summarise_votes(result.all_predictions, corpus_clips):
            metrics["votes"] = vote_metrics
        if by:
            metrics["by"] = {name: summarise_groups(predictions, corpus_clips, name) for name in by}
        if result.pool_reports:
            metrics["pool"] = {fold: asdict(report) for fold, report in result.pool_reports.items()}
        protocol = _describe_protocol(names, test, prepared, inputs)
        writer.write_result(predictions, ResultKey(system), PREDICTIONS_FILE)
        if result.tied_predictions is not None:
            writer.write_tied_predictions(result.tied_predictions)
        writer.save_metrics(
            {"format": FORMAT, "inputs": inputs, "protocol": protocol, "arithmetic": environment}
            | metrics
        )
    summary = f"{system} on {source.title}: {describe_evaluation(metrics, protocol)}"
    return f"{summary}\nResults are in {out}", prepared.unreadable_count


def _list_optional_inputs(
    prepared: PreparedCorpus, *, defaults: Settings, classes: str | None
) -> dict[str, Any]:
    """Return the entries of `records.OPTIONAL_INPUTS` whose options are not at their defaults."""
    settings = vars(prepared.settings).items()
    changes = {name: value for name, value in settings if value != getattr(defaults, name)}
    pool = prepared.clips[mark_pool_rows(prepared.clips)]
    inputs = {
        "targets": changes.pop("targets", None),
        "label_source": changes.pop("label_source", None),
        "classes": classes and format_classes(classes),
        "parameters": changes,
        "unlabelled": len(pool)
        and {"clips": len(pool), "fingerprint": compute_fingerprint(pool[["clip", "audio"]])},
    }
    return {name: value for name, value in inputs.items() if value}


def _describe_protocol(
    names: Sequence[str], test: str | None, prepared: PreparedCorpus, inputs: dict[str, Any]
) -> str:
    test_split = get_test_split(prepared.clips)
    if test:
        parts = [f"tested on {test} after training on {' and '.join(names)}"]
    elif test_split:
        parts = [f"tested on the {test_split} rows of the split column"]
    else:
        parts = ["cross-validation"]
    parts.append(describe_speaker_protocol(share_speakers=inputs["speakers_shared"]))
    if get_system_spec(inputs["system"]).paper == "mcil" and not (test or test_split):
        parts.append("on D3's ambiguous clips")
    if "profile" in inputs:
        parts.append(f"profile {inputs['profile']}")
    parts += describe_evaluation_options(inputs)
    if "unlabelled" in inputs:
        parts[-1] += " (their speakers are unknown, and may include test speakers)"
    return ", ".join(parts)
