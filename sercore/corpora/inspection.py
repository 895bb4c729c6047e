"""Summary statistics of a validated corpus, as a dictionary or as text."""

from typing import Any

from sercore.corpora.validation import ValidationResult
from sercore.tables import sort_emotions

CLIPPING_THRESHOLD, SILENCE_THRESHOLD = 0.001, 0.8
"""A clip is reported above these fractions of full-scale samples and of silent frames."""


def summarise_corpus(validation: ValidationResult) -> dict[str, Any]:
    """Return counts, durations and quality problems, in the `sercore inspect --json` format."""
    clips, counts = validation.clips, validation.clips.emotion.value_counts()
    seconds = clips.duration.agg(["sum", "min", "median", "max"]).fillna(0).round(3)
    return {
        "clips": len(clips),
        "speakers": clips.speaker.nunique(),
        "emotions": {name: int(counts[name]) for name in sort_emotions(counts.index)},
        "unlabelled": int(clips.emotion.isna().sum()),
        "without_speaker": int(clips.speaker.isna().sum()),
        "seconds": dict(zip(["total", "shortest", "median", "longest"], seconds, strict=True)),
        "clipped": clips["clip"][clips.clipped > CLIPPING_THRESHOLD].tolist(),
        "mostly_silent": clips["clip"][clips.silence > SILENCE_THRESHOLD].tolist(),
        "duplicates": validation.duplicates,
        "skipped": validation.skipped[["path", "reason"]].to_dict("records"),
    }


def describe_corpus(validation: ValidationResult, *, max_lines: int | None = None) -> str:
    """Format `summarise_corpus` as text, with at most `max_lines` items per section."""
    summary = summarise_corpus(validation)
    seconds = summary["seconds"]
    lines = [
        f"{summary['clips']:,} clips of {summary['speakers']} speakers, "
        f"{seconds['total'] / 60:.1f} minutes. "
        f"Durations range from {seconds['shortest']:.1f} to {seconds['longest']:.1f} s.",
        f"{summary['unlabelled']:,} are unlabelled, "
        f"and {summary['without_speaker']:,} have no speaker id.",
    ]
    labelled_count = sum(summary["emotions"].values())
    sections = {
        "Emotions": [
            f"{name}: {count:,} ({count / labelled_count:.0%})"
            for name, count in summary["emotions"].items()
        ],
        "Duplicate recordings": [" = ".join(copies) for copies in summary["duplicates"]],
        "Clipped": summary["clipped"],
        "Mostly silent": summary["mostly_silent"],
        "Skipped files": validation.describe_skipped(max_broken_per_cause=None),
    }
    for title, items in sections.items():
        listed = items[:max_lines]
        count = len(summary["skipped"] if title == "Skipped files" else items)
        lines += [f"{title}: {count:,}", *(f"  {item}" for item in listed)]
        lines += ["  …"] * (len(listed) < len(items))
    return "\n".join(lines)
