"""`sercore inspect`: validate a corpus, summarise its files, and write its manifest."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sercore.corpora.conversion import ConvertedCorpus, convert_corpora
from sercore.corpora.corrections import apply_corrections
from sercore.corpora.inspection import describe_corpus, summarise_corpus
from sercore.corpora.manifest import require_new_manifest, write_manifest
from sercore.corpora.validation import validate_clips
from sercore.errors import SercoreError


def inspect_corpus(
    names: Sequence[str],
    *,
    as_json: bool,
    table: Path | None,
    pattern: str | None,
    columns: Sequence[str],
    labels: Sequence[str],
    corrections: Path | None,
) -> str:
    """Return a summary of the joined corpora `names`, and write their manifest to `table`.

    `columns` and `labels` are the ``KEY=VALUE`` arguments of `--column` and `--relabel`.
    """
    if table:
        require_new_manifest(table)
    corpus = convert_corpora(
        names,
        pattern=pattern,
        columns=_parse_assignments("--column", columns),
        labels=_parse_assignments("--relabel", labels),
    )
    validation = validate_clips(corpus.rows)
    if table or corrections or not as_json:
        validation.require_clips(corpus.source.title)
    if corrections:
        validation = replace(validation, clips=apply_corrections(validation.clips, corrections))
    if table:
        write_manifest(validation.clips, table)
    if as_json:
        usage = {"used": corpus.used_columns, "ignored": corpus.ignored_columns}
        return json.dumps(summarise_corpus(validation) | {"columns": usage}, indent=2)
    lines = [f"{corpus.source.title}. {corpus.source.credit}.", *_describe_columns(corpus)]
    return "\n".join([*lines, describe_corpus(validation), *[f"Wrote {table}"] * bool(table)])


def _describe_columns(corpus: ConvertedCorpus) -> list[str]:
    if not corpus.used_columns:
        return []
    used = [
        name if heading == name else f"{name}={heading}"
        for name, heading in corpus.used_columns.items()
    ]
    ignored = ", ".join(corpus.ignored_columns) or "none"
    return [f"Columns used: {', '.join(used)}", f"Columns ignored: {ignored}"]


def _parse_assignments(option: str, arguments: Sequence[str]) -> dict[str, str]:
    """Parse ``KEY=VALUE`` arguments, each of which may join several with commas."""
    assignments: dict[str, str] = {}
    for argument in arguments:
        items = argument.split(",")
        for item in items if all("=" in item for item in items) else [argument]:
            key, separator, value = map(str.strip, item.partition("="))
            if not (key and separator) or "=" in value:
                raise SercoreError(f"{option} must have the form KEY=VALUE, not {item!r}.")
            if assignments.setdefault(key.lower(), value) != value:
                raise SercoreError(f"{option} gives {key!r} more than one value.")
    return assignments
