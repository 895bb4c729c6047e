"""Labels from directory names, for a corpus with one directory per emotion."""

import re
import shlex
from collections import Counter
from pathlib import Path

import pandas as pd

from sercore.corpora.columns import match_split_names, parse_splits
from sercore.corpora.labels import EMOTION_SYNONYMS, normalise_emotions
from sercore.corpora.patterns import suggest_pattern
from sercore.errors import SercoreError


def parse_directories(root: Path, files: list[Path]) -> pd.DataFrame:
    """Return each file's `directory` and `emotion`, and its `split` under train and test.

    The emotion is the directory name at the depth with the most known emotions. No speaker is read
    from a directory name, since it could as well be a session.
    """
    parents = pd.DataFrame([dict(enumerate(path.relative_to(root).parts[:-1])) for path in files])
    levels = [parents[depth].astype(str) for depth in parents]
    emotion_counts = [
        len(set(normalise_emotions(level)) & EMOTION_SYNONYMS.keys()) for level in levels
    ]
    if not levels or (len(levels) > 1 and not any(emotion_counts)):
        raise _make_layout_error(root, files, "no level of its directories is named after emotions")
    directories = levels.pop(emotion_counts.index(max(emotion_counts)))
    if cause := _diagnose_directories(directories.dropna(), files):
        raise _make_layout_error(root, files, cause)
    labels = pd.DataFrame({"directory": directories, "emotion": normalise_emotions(directories)})
    for level in levels:
        splits = match_split_names(level[directories.notna()])
        if splits.notna().all() and splits.nunique() > 1:
            labels["split"] = parse_splits(level[directories.notna()], root)
    return labels


def format_inspect_command(corpus: Path, *options: str) -> str:
    """Return the shell command that writes the manifest of `corpus`, for an error message."""
    return shlex.join(["sercore", "inspect", str(corpus), *options, "--table", "manifest.csv"])


def _diagnose_directories(directories: pd.Series, files: list[Path]) -> str | None:
    """Return why the `directories` of `files` cannot be classes, or None if they can."""
    names = directories.drop_duplicates()
    listing = ", ".join(names[:3]) + ", ..." * (len(names) > 3)
    emotions = normalise_emotions(names)
    if emotions.isna().all():
        return f"no directory is named after an emotion ({listing})"
    if len(splits := names[match_split_names(names).notna()]):
        return f"its directory {splits.iloc[0]} is a split, not an emotion"
    tokens = [_partition_tokens(name) for name in names[~emotions.isin(EMOTION_SYNONYMS)]]
    qualifiers = Counter(
        qualifier for token_emotions, qualifier in tokens if token_emotions and qualifier
    )
    numbered = Counter(
        token_emotions for token_emotions, qualifier in tokens if re.search(r"\d", qualifier)
    )
    repeated = [
        *qualifiers.values(),
        *(count for token_emotions, count in numbered.items() if token_emotions),
    ]
    if max(repeated, default=0) > 1:
        return f"its directory names join an emotion to another token ({listing})"
    if emotions.isin(EMOTION_SYNONYMS).any():
        return None
    # Integer class labels count from 0. Other numbered directories are speakers or sessions.
    if numbered[frozenset()] and set(names) != set(map(str, range(len(names)))):
        return f"its directories are numbered like speakers or sessions ({listing})"
    for name, indices in directories.groupby(directories).groups.items():
        file_emotions = {_partition_tokens(files[index].stem)[0] for index in indices}
        if len(file_emotions - {frozenset()}) > 1:
            return f"the file names in its directory {name} contain several emotions"
    return None


def _partition_tokens(name: str) -> tuple[frozenset[str], str]:
    """Return the known emotions among the words of `name`, and its other words and numbers."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    tokens = re.findall(r"[^\W\d_]+|\d+", spaced)
    emotions = frozenset(EMOTION_SYNONYMS[token] for token in tokens if token in EMOTION_SYNONYMS)
    return emotions, " ".join(token for token in tokens if token not in EMOTION_SYNONYMS)


def _make_layout_error(root: Path, files: list[Path], cause: str) -> SercoreError:
    paths = [path.relative_to(root).as_posix() for path in files]
    pattern = suggest_pattern(paths)
    if "{emotion}" in pattern:
        advice = "Check that this pattern names the right fields of"
    else:
        advice = "In this pattern, put {emotion} and {speaker} at their positions in"
    return SercoreError(
        f"{root} matches no supported corpus layout, and does not have one directory per "
        f"emotion: {cause}. Write a manifest (a table of path, emotion, speaker), and pass it as "
        f"the corpus. {advice} paths such as {paths[len(paths) // 2]}:\n"
        f"  {format_inspect_command(root, '--pattern', pattern)}\n"
        "If a table lists the labels, pass that table as the corpus instead."
    )
