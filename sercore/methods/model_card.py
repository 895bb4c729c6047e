"""The model card: a saved model's training data, measured accuracy and limitations."""

import re
from typing import Any

_TEMPLATE = """\
# A sercore emotion model

{usage}

{facts}

## Measured accuracy

{accuracy}

## Limitations

{limitations}
"""

MEASURED_ON = {
    "cross-validation": "cross-validation on the training data",
    "dev": "evaluation on the dev split, which was not trained on",
    "held-out": "evaluation on a validation set held out from training",
}
"""The values of a card's `measured_on`, and their descriptions."""

_SPEAKER_DEPENDENT = (
    "**Speaker-dependent evaluation.** The scores are from {method}, and the scored speakers may "
    "also be in training. Expect much lower accuracy on new speakers."
)
_SPEAKER_INDEPENDENT = (
    "Speaker-independent {method}, with 95% confidence intervals from a speaker-level bootstrap "
    "where there are at least three speakers."
)


def render_card(description: dict[str, Any]) -> str:
    """Return the model card as Markdown, from the contents of `model.json`."""
    system = description.get("system")
    usage = "Label audio with `sercore predict THIS_DIRECTORY AUDIO...`."
    if system and system["name"] is None:
        usage = "Load it with `sercore.Recogniser.load(THIS_DIRECTORY, system=FACTORY)`."
    return _TEMPLATE.format(
        usage=usage,
        facts="\n".join(f"- **{name}:** {text}" for name, text in _list_facts(description).items()),
        accuracy=_describe_accuracy(description),
        limitations="\n".join(f"- {text}" for text in _list_limitations(description)),
    )


def describe_pool(card: dict[str, Any]) -> str | None:
    """Return what training did with the unlabelled clips, or None if there were none."""
    if skipped_count := card.get("skipped_unlabelled_clips"):
        return f"Skipped {skipped_count:,} unlabelled clip(s): {card['system']} cannot use them."
    if not (pool := card.get("pool")):
        return None
    subject = f"The pool of {pool['clip_count']:,} unlabelled clip(s)"
    origin = "Its labels are model-labelled (pseudo-labels), not human annotations."
    if "is_used" not in pool:
        return f"{subject} was passed to the system, which reported no validation of it. {origin}"
    if not card.get("telephone_pool", {}).get("is_used", True):
        origin = f"The telephone-band head does not use it. {origin}"
    return (
        f"{subject} was {'used' if pool['is_used'] else 'not used'}: the validation UA was "
        f"{pool['supervised_ua']:.1%} without it and {pool['semi_supervised_ua']:.1%} with it. "
        f"{origin}"
    )


def _list_facts(description: dict[str, Any]) -> dict[str, str]:
    card, system = description["card"], description.get("system")
    facts = {"Emotions": _escape_markdown(", ".join(description["emotions"]))}
    if system:
        options = [f"{name} {card[name]}" for name in ("profile", "seed") if name in card]
        facts["System"] = (
            f"{_escape_markdown(', '.join([card['system'], *options]))}. `model.json` has its "
            "settings. Frozen pretrained layers, if it has any, are not included, and have "
            "separate licences."
        )
    else:
        facts["Encoders"] = (
            f"{_escape_markdown(', '.join(description['encoders']))}. "
            "Their weights are not included, and have separate licences."
        )
    size = card.get("training", card["measured"])
    facts["Training data"] = _escape_markdown(card["training_data"])
    if size:
        has_speakers = size["speakers"] and ("training" in card or card["speakers_apart"])
        speakers = size["speakers"] if has_speakers else "unknown"
        facts["Training data"] = (
            f"{size['clips']} clips from {speakers} speakers. {facts['Training data']}"
        )
    if card.get("targets") == "votes":
        facts["Targets"] = "the listeners' vote distributions (soft labels)."
    if card.get("label_source") == "plurality":
        facts["Labels"] = "the listeners' plurality vote."
    if pool := describe_pool(card):
        facts["Unlabelled data"] = _escape_markdown(pool)
    low, high = description["passband_hz"]
    speech = "the detected speech" if description["trained_with_vad"] else "a clip with speech"
    return facts | {"Input": f"{speech}, from {low} to {high} Hz."}


def _describe_accuracy(description: dict[str, Any]) -> str:
    card = description["card"]
    if not (measured := card["measured"]):
        return "Not measured, and not calibrated. `sercore train` and `Recogniser.fit` do both."
    protocol = _SPEAKER_INDEPENDENT if card["speakers_apart"] else _SPEAKER_DEPENDENT
    selected = "penalty" if "encoders" in description else "system's options (such as its epoch)"
    rows = {
        "Unweighted accuracy (UA, also called UAR or balanced accuracy)": measured["UA"],
        "Weighted accuracy (WA), the fraction of clips classified correctly": measured["WA"],
    }
    if "measured_telephone" in card:
        rows["UA on telephone-band (8 kHz) speech"] = card["measured_telephone"]["UA"]
    for sex, group in card.get("by_sex", {}).items():
        missing = ", ".join(group["missing_classes"])
        notes = [_format_size(group, card), *[f"no {missing} clips"] * bool(missing)]
        rows[_escape_markdown(f"UA, sex {sex} ({'; '.join(notes)})")] = group["UA"]
    return "\n".join(
        [
            protocol.format(method=MEASURED_ON[card.get("measured_on", "cross-validation")]),
            f"The same {_format_size(measured, card)} selected the {selected} and the "
            "temperature, so these scores are optimistically biased.",
            "\n| Metric | Value |\n|---|---|",
            *(f"| {name} | {_format_score(score)} |" for name, score in rows.items()),
            f"| Expected calibration error | {measured['calibration_error']:.1%} |",
            f"| Clips flagged as ambiguous | {measured['share_ambiguous']:.1%} |",
        ]
    )


def _list_limitations(description: dict[str, Any]) -> list[str]:
    card, is_probe = description["card"], "encoders" in description
    prior = (
        "was trained with class-balanced weights"
        if is_probe
        else "is not calibrated for other class frequencies than those of its corpus"
    )
    limitations = [
        "Under a mismatch of language, microphone or speaking style, expect lower accuracy"
        + (
            ". Distance from the training data lowers the confidence, but does not calibrate it."
            if is_probe
            else " and overconfident probabilities."
        ),
        f"It is a closed-set classifier over the emotions above, and {prior}.",
    ]
    if not is_probe:
        limitations.append(
            "It has no telephone-band head, and its robustness to noise and gain is unmeasured."
        )
    if card.get("ignores_transcripts"):
        limitations.append(
            "It was trained and measured without transcripts, since there are none at inference. "
            "`sercore evaluate` scores this system with them."
        )
    if card.get("pool"):
        limitations.append(
            "Unlabelled audio may include the scored speakers, which would raise the scores."
        )
    return [
        *limitations,
        "It predicts perceived emotion. That is not what the speaker feels, and must not be the "
        "basis of decisions about a person.",
        "The training data's licence may also apply to the model.",
    ]


def _format_size(metrics: dict[str, Any], card: dict[str, Any]) -> str:
    speakers = f" of {metrics['speakers']} speaker(s)" * card["speakers_apart"]
    return f"{metrics['clips']} clips{speakers}"


def _format_score(score: dict[str, Any]) -> str:
    interval = "" if score["low"] is None else f" [{score['low']:.1%}, {score['high']:.1%}]"
    return f"{score['value']:.1%}{interval}"


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>&|]", r"\\\g<0>", " ".join(text.split()))
