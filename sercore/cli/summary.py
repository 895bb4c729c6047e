"""The score summary that `sercore evaluate` and `sercore train` print."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from sercore.bootstrap import MIN_SPEAKER_COUNT
from sercore.metrics import METRICS
from sercore.results.formatting import describe_significance, format_interval


def describe_speaker_protocol(*, share_speakers: bool) -> str:
    """Name the protocol, with a warning if it is speaker-dependent."""
    if share_speakers:
        return "speaker-dependent (SPEAKERS SHARED between training and test)"
    return "speaker-independent"


def describe_scores(metrics: Mapping[str, Any], protocol: str) -> str:
    """Format the UA and WA of `summarise_predictions` as a sentence."""
    ua, wa = (format_interval(pd.Series(metrics[name], dtype=float)) for name in ("UA", "WA"))
    return f"UA {ua}, WA {wa} on {metrics['clips']} clips. Protocol: {protocol}."


def describe_evaluation(metrics: Mapping[str, Any], protocol: str) -> str:
    """Format the contents of `metrics.json`: the scores, then any votes, pool and groups."""
    lines = [describe_scores(metrics, protocol)]
    if "votes" in metrics:
        lines.append(describe_vote_scores(metrics["votes"]))
    if reports := metrics.get("pool"):
        used_count = sum(report["is_used"] for report in reports.values())
        lines.append(
            "Semi-supervised: the pseudo-labels of unlabelled training clips passed validation "
            f"and were used in {used_count} of {len(reports)} fold(s)."
        )
    for column, summary in metrics.get("by", {}).items():
        lines += [f"By {column}:", *(f"  {line}" for line in _describe_groups(summary))]
    return "\n".join(lines)


def describe_vote_scores(metrics: Mapping[str, Any]) -> str:
    """Format the result of `evaluation.summarise_votes` as a sentence."""
    f1 = format_interval(pd.Series(metrics["multilabel_F1"], dtype=float))
    kl, js = (
        format_interval(pd.Series(metrics[name], dtype=float), scale=1, format_spec=".3f")
        for name in ("KL", "JS")
    )
    tie_count = metrics["unlabelled_clips"]
    return (
        f"Against the listeners' votes: multi-label macro-F1 {f1}, KL {kl} and JS {js} nats on "
        f"{metrics['clips']} clips{f', including {tie_count} without a label' * bool(tie_count)}."
    )


def _describe_groups(summary: Mapping[str, Any]) -> list[str]:
    def format_metrics(scores: Mapping[str, Any], format_spec: str) -> str:
        rows = pd.DataFrame({name: scores[name] for name in METRICS}, dtype=float).items()
        return ", ".join(
            f"{name} {format_interval(row, format_spec=format_spec)}" for name, row in rows
        )

    lines = []
    for name, group in summary["groups"].items():
        line = f"{name}: {format_metrics(group, '.1f')} on {group['clips']} clips of "
        line += f"{group['speakers']} speaker(s)."
        if group["speakers"] < MIN_SPEAKER_COUNT:
            line += f" An interval requires {MIN_SPEAKER_COUNT} speakers."
        if group["missing_classes"]:
            line += f" Not comparable: it has no {', '.join(group['missing_classes'])} clips."
        lines.append(line)
    if difference := summary["difference"]:
        line = f"{' minus '.join(difference['groups'])}: {format_metrics(difference, '+.1f')}"
        if any(summary["groups"][name]["missing_classes"] for name in difference["groups"]):
            line += f" on the classes that both have ({', '.join(difference['classes'])})"
        ua = pd.Series(difference["UA"], dtype=float)
        lines.append(line + "." + f" UA is {describe_significance(ua)}." * pd.notna(ua["low"]))
    return lines
