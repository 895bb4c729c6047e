"""The reader of stored results: predictions, embeddings and saliency maps."""

__lazy_modules__ = ["sercore.audio.features"]

import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors
from numpy.typing import NDArray

from sercore.audio.features import FeatureSettings
from sercore.results.compatibility import lock_records
from sercore.results.integrity import verify_run
from sercore.results.records import (
    EVALUATION_RECORD,
    PREDICTIONS_FILE,
    TIED_PREDICTIONS_FILE,
    Record,
    ResultKey,
    get_result_key,
    read_point_record,
    read_records,
)
from sercore.tables import read_stored, select_emotion_columns, sort_emotions

_RESULT_DIRECTORIES = "figures/results/*/"


class StoredRun:
    """The results that notebooks, or `sercore evaluate`, stored in a directory for one corpus.

    Parameters
    ----------
    directory
        The output directory.
    corpus
        The corpus's name.
    records
        The records that describe the results, by name.
    paths
        The predictions tables.
    clips
        A clip table with the audio's current paths. It also replaces a missing stored clip table.

    Attributes
    ----------
    results
        The results by model, then by stage: "before", "after", or "" for a model without stages.
    """

    def __init__(
        self,
        directory: Path,
        corpus: str,
        records: dict[str, Record],
        paths: list[Path],
        clips: pd.DataFrame | None = None,
    ) -> None:
        self.directory, self.corpus, self.records = directory, corpus, records
        self._current_clips = clips
        by_priority = sorted(records.values(), key=lambda record: bool(record.get("results")))
        self.label = by_priority[-1]["label"] if records else corpus
        self.results: dict[str, dict[str, Result]] = {}
        for path in paths:
            relative_path = path.relative_to(directory).as_posix()
            record = self._find_record(relative_path)
            result = Result(self, path, get_result_key(record, relative_path), record)
            self.results.setdefault(result.model, {})[result.stage] = result
        self.results = dict(sorted(self.results.items()))

    @property
    def figures(self) -> list[Path]:
        """The PNG files that the notebooks saved."""
        if EVALUATION_RECORD in self.records:
            return []
        return sorted((self.directory / "figures" / self.corpus).glob("[!.]*.png"))

    @cached_property
    def clips(self) -> pd.DataFrame:
        """The clip table, indexed by clip, without the columns that predictions tables have."""
        paths = sorted((self.directory / "clips" / self.corpus).glob("[!.]*.csv"))
        current = self._current_clips
        if current is None:
            current = pd.DataFrame(columns=["clip", "path"])
        clips = pd.concat([*map(read_stored, paths)] or [current])
        clips = clips.drop_duplicates("clip").set_index("clip")
        current_paths = current.set_index("clip").path.reindex(clips.index)
        clips["path"] = current_paths.where(current_paths.notna(), clips.path)
        return clips.drop(columns=["speaker", "emotion", "fold"], errors="ignore")

    def _find_record(self, relative_path: str) -> Record:
        for record in self.records.values():
            if relative_path in record.get("systems", {}) or (
                Path(relative_path).stem in record.get("results", [])
            ):
                return record
        return {}


@dataclass(frozen=True, eq=False)
class Result:
    """A predictions table of a stored run. Its files are read on first use."""

    run: StoredRun
    path: Path
    key: ResultKey
    record: Record = field(repr=False)
    _row_indices: dict["Result", NDArray[np.int64]] = field(default_factory=dict, repr=False)

    def __str__(self) -> str:
        return f"{self.model} {self.stage}".strip()

    @cached_property
    def model(self) -> str:
        """The system's name, followed by the committee member's if there is one."""
        if "evaluation" in self.record:
            return self.key.system
        return self.key._replace(stage=None).stem

    @property
    def stage(self) -> str:
        """The training stage: "before", "after", or "" if the system has no stages."""
        return self.key.stage or ""

    @property
    def committee(self) -> str:
        """The system's name if it has members or stages, or else ""."""
        return self.key.system if self.key.member or self.key.stage else ""

    @property
    def label(self) -> str:
        """The corpus, profile and changed settings, with any further parameters of a sweep."""
        label = str(self.record.get("label", self.run.label))
        if (point := read_point_record(self.run.directory)) is None:
            return label
        settings = self.record.get("inputs", {}).get("settings", [])
        recorded = {"seed", "corrections", "share_speakers", "plain_figures", *settings}
        extra = {name: value for name, value in point["parameters"].items() if name not in recorded}
        if point["corpus"] != self.run.corpus:
            extra["corpus"] = point["corpus"]
        notebook = Path(point["notebook"]).stem
        if not (self.run.directory / "records" / f"{notebook}.json").exists():
            extra["notebook"] = notebook
        return ", ".join([label, *(f"{name}={value}" for name, value in extra.items())])

    @property
    def fingerprint(self) -> str:
        """The hash of the run's audio and labels."""
        return self.record.get("inputs", {}).get("clips", "")

    @property
    def seed(self) -> int:
        """The run's random seed."""
        return self.record.get("inputs", {}).get("seed", 0)

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """The predictions table as stored."""
        return read_stored(self.path)

    @cached_property
    def all_predictions(self) -> pd.DataFrame:
        """`predictions`, followed by any for the test clips that have votes but no label."""
        if TIED_PREDICTIONS_FILE not in self.record.get("checksums", {}):
            return self.predictions
        tied = read_stored(self.run.directory / TIED_PREDICTIONS_FILE)
        return pd.concat([self.predictions, tied], ignore_index=True)

    @cached_property
    def table(self) -> pd.DataFrame:
        """The predictions, joined with the clip table."""
        return self.predictions.join(self.run.clips, on="clip")

    @cached_property
    def emotions(self) -> list[str]:
        """The model's classes."""
        return sort_emotions(select_emotion_columns(self.predictions, "p"))

    @cached_property
    def probabilities(self) -> NDArray[np.float64]:
        """Class probabilities, of shape `(n_clips, n_classes)`."""
        return select_emotion_columns(self.predictions, "p")[self.emotions].to_numpy(np.float64)

    @property
    def feature_settings(self) -> FeatureSettings:
        """The settings of the input features that the stored saliency maps cover."""
        return FeatureSettings(**json.loads(self._arrays[1]["features"]))

    @cached_property
    def voters(self) -> list["Result"]:
        """The voters: the committee's members at this stage, or else the run's related systems."""
        voters: list[Result] = []
        for stages in self.run.results.values():
            candidate = stages.get(self.stage)
            if (
                candidate
                and not candidate._is_derived
                and (candidate._family, candidate.emotions) == (self._family, self.emotions)
                and not any(
                    np.array_equal(voter.probabilities, candidate.probabilities) for voter in voters
                )
            ):
                voters.append(candidate)
        return voters or [self]

    @cached_property
    def uncertainty(self) -> pd.DataFrame:
        """Two uncertainty scores for each row, averaged over the panel.

        `disagreement` is the fraction of votes against the modal class. `mislabelling` is the
        margin by which the highest mean probability of another class exceeds that of the label.
        """
        votes, probability_sums = np.zeros((2, len(self._clip_index), len(self.emotions)))
        for member in self.voters:
            member_rows = self.get_row_indices(member)
            rows = np.flatnonzero(member_rows >= 0)
            votes[rows, member.get_class_indices("predicted")[member_rows[rows]]] += 1
            probability_sums[rows] += member.probabilities[member_rows[rows]]
        voter_counts = votes.sum(axis=1).clip(min=1)
        is_label = self.get_class_indices("emotion")[:, np.newaxis] == np.arange(len(self.emotions))
        label_sums = (probability_sums * is_label).sum(axis=1)
        margins = np.where(is_label, 0, probability_sums).max(axis=1) - label_sums
        minority_votes = votes.sum(axis=1) - votes.max(axis=1)
        return pd.DataFrame(
            {"disagreement": minority_votes / voter_counts, "mislabelling": margins / voter_counts}
        )

    def get_class_indices(self, column: str) -> NDArray[np.int64]:
        """Return each row's "emotion" or "predicted" as an index into `emotions`."""
        return self._class_indices[column]

    def get_row_indices(self, target: "Result") -> NDArray[np.int64]:
        """Return each row's index in `target`, or -1 if `target` lacks the clip."""
        if target not in self._row_indices:
            self._row_indices[target] = target._clip_index.get_indexer(self._clip_index)
        return self._row_indices[target]

    def get_array(self, name: str) -> NDArray[Any] | None:
        """Return the array "embeddings" or "saliency", or None if it was not stored."""
        return self._arrays[0].get(name)

    @property
    def _family(self) -> tuple[str, str]:
        return self.committee, self.model.partition("-")[0].replace("best", "encoders")

    @property
    def _is_derived(self) -> bool:
        """Whether the predictions are computed from other results, and so do not vote."""
        if self.committee:
            return self.key.member in (None, "majority")
        return self.model == "best-adapted"

    @cached_property
    def _clip_index(self) -> pd.Index:
        return pd.Index(self.predictions["clip"])

    @cached_property
    def _class_indices(self) -> dict[str, NDArray[np.int64]]:
        classes = pd.Index(self.emotions)
        return {key: classes.get_indexer(self.predictions[key]) for key in ("emotion", "predicted")}

    @cached_property
    def _arrays(self) -> tuple[dict[str, NDArray[Any]], dict[str, str]]:
        path = self.run.directory / "embeddings" / self.run.corpus / f"{self.path.stem}.safetensors"
        if not path.exists():
            return {}, {}
        with safetensors.safe_open(path, "numpy") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, file.metadata() or {}


def find_runs(*directories: str | Path, clips: pd.DataFrame | None = None) -> list[StoredRun]:
    """Return the runs and evaluations in `directories`, newest first within each.

    Parameters
    ----------
    *directories
        Output directories, or directories up to two levels above them.
    clips
        A clip table with the audio's current paths.

    Raises
    ------
    DamagedRunError
        If any of the runs is incomplete.
    """
    runs = []
    for root in (Path(name).expanduser().resolve() for name in directories):
        if any(root.glob(_RESULT_DIRECTORIES)):
            children = [path.parent for path in root.glob(f"*/{PREDICTIONS_FILE}")]
        else:
            children = [*root.glob("*/"), *root.glob("*/*/")]
        dated_runs = []
        for directory in [root, *sorted(children)]:
            if not (directory.name == "figures" and (directory / "results").is_dir()):
                with lock_records(directory):
                    dated_runs += _read_runs(directory, clips)
        runs += [run for _, run in sorted(dated_runs, key=lambda pair: pair[0], reverse=True)]
    return [run for run in runs if run.results]


def _read_runs(directory: Path, clips: pd.DataFrame | None) -> list[tuple[float, StoredRun]]:
    """Verify `directory`, and return the modification time and content of each run in it."""
    verify_run(directory)
    records, runs = read_records(directory), []
    if record := records.pop(EVALUATION_RECORD, None):
        path, corpus = directory / PREDICTIONS_FILE, record["inputs"]["corpus"]
        run = StoredRun(directory, corpus, {EVALUATION_RECORD: record}, [path], clips)
        runs.append((path.stat().st_mtime, run))
    for path in directory.glob(_RESULT_DIRECTORIES):
        subset = {
            name: record
            for name, record in records.items()
            if record["inputs"]["corpus"] == path.name
        }
        run = StoredRun(directory, path.name, subset, sorted(path.glob("[!.]*.csv")), clips)
        runs.append((path.stat().st_mtime, run))
    return runs
