"""The JSON records of an output directory, which describe how its results were produced."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from sercore.errors import SercoreError

FORMAT = 1
"""The version of the run directory's layout, of `point.json` and of `metrics.json`."""
EVALUATION_RECORD = "sercore-evaluate"
"""The name of the record that `sercore evaluate` writes. Other records are named by notebook."""
METRICS_FILE, PREDICTIONS_FILE = "metrics.json", "predictions.csv"
TIED_PREDICTIONS_FILE = "tied-predictions.csv"
"""An evaluation's predictions for the test clips that have votes but no label."""
OPTIONAL_INPUTS: dict[str, Any] = {
    "targets": "labels", "label_source": "corpus", "classes": None, "parameters": {},
    "unlabelled": None,
}  # fmt: skip
"""The inputs that `metrics.json` omits when they have these default values."""

type Record = dict[str, Any]


class ResultKey(NamedTuple):
    """The system, committee member and training stage that produced a predictions table."""

    system: str
    member: str | None = None
    stage: str | None = None

    @property
    def stem(self) -> str:
        """The file name in a run directory, without its suffix.

        Examples
        --------
        >>> ResultKey("encoders-mcil", "whisper-tiny:2", "after").stem
        'encoders-mcil-whisper-tiny-2-after'
        >>> [ResultKey("mcil", stage=stage).stem for stage in ("before", "after")]
        ['mcil-baseline', 'mcil']
        """
        if self.system == "mcil" and not self.member:
            return "mcil-baseline" if self.stage == "before" else "mcil"
        return re.sub(r"[^\w.-]+", "-", "-".join(filter(None, self)))


class DamagedRunError(SercoreError):
    """A file of a run directory is missing, truncated or modified."""

    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(path, problem)
        self.path, self.problem = path, problem

    def __str__(self) -> str:
        return (
            f"Incomplete or damaged run: {self.path} {self.problem}. "
            "Copy the run again, rerun it, or move its directory elsewhere."
        )


def read_record(path: Path, *required_keys: str) -> Record:
    """Return the JSON object in `path`, after checking its format and `required_keys`."""
    try:
        record = json.loads(path.read_bytes())
        version = record["format"]
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedRunError(path, "is truncated, or is not a record") from error
    if version != FORMAT:
        raise SercoreError(f"{path} has format {version}. Upgrade sercore.")
    if missing_keys := [key for key in required_keys if key not in record]:
        raise DamagedRunError(path, f"has no {missing_keys[0]!r}")
    return record


def read_records(directory: Path) -> dict[str, Record]:
    """Return the records in `directory` by name.

    A `metrics.json` that no stored record describes gets a record derived from its inputs.
    """
    paths = sorted([*directory.glob("records/*.json"), *directory.glob("figures/records/*.json")])
    records = {
        path.stem: read_record(path, "inputs", "label")
        for path in paths
        if not path.name.startswith(".")  # macOS adds hidden `._` files to a copy.
    }
    inputs = read_evaluation_inputs(directory)
    if inputs and inputs != records.get(EVALUATION_RECORD, {}).get("evaluation"):
        records[EVALUATION_RECORD] = make_evaluation_record(inputs)
    return records


def read_evaluation_inputs(directory: Path) -> dict[str, Any] | None:
    """Return the inputs in `metrics.json`, or None unless `sercore evaluate` wrote that file."""
    path = directory / METRICS_FILE
    try:
        is_evaluation = {"fingerprint", "system"} <= json.loads(path.read_bytes())["inputs"].keys()
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
    return read_record(path)["inputs"] if is_evaluation else None


def make_evaluation_record(inputs: dict[str, Any]) -> Record:
    """Return the part of an evaluation's record that follows from the inputs in `metrics.json`."""
    profile, seed = inputs.get("profile"), inputs.get("seed", 0)
    return {
        "format": FORMAT,
        "inputs": {"corpus": inputs["corpus"], "clips": inputs["fingerprint"], "seed": seed},
        "evaluation": inputs,
        "label": make_label(
            inputs["corpus"],
            profile,
            *describe_evaluation_options(inputs),
            share_speakers=inputs["speakers_shared"],
        ),
        "systems": {PREDICTIONS_FILE: ResultKey(inputs["system"])._asdict()},
    }


def describe_evaluation_options(inputs: dict[str, Any]) -> list[str]:
    """Return a phrase for each of `OPTIONAL_INPUTS` in `inputs`, with the pool's last."""
    phrases = [f"classes {inputs['classes']}"] if "classes" in inputs else []
    phrases += ["plurality labels"] * ("label_source" in inputs)
    phrases += ["trained on votes"] * ("targets" in inputs)
    phrases += [f"{name}={value}" for name, value in inputs.get("parameters", {}).items()]
    if "unlabelled" in inputs:
        phrases.append(f"{inputs['unlabelled']['clips']:,} unlabelled clips")
    return phrases


def make_label(
    title: str,
    profile: str | None,
    *changes: str,
    is_corrected: bool = False,
    share_speakers: bool = False,
) -> str:
    """Describe a run's corpus, profile and changed settings. The leaderboard groups by the text."""
    parts = [title, profile and f"profile {profile}", *changes]
    parts += ["corrected labels"] * is_corrected
    parts += ["SPEAKERS SHARED between training and test"] * share_speakers
    return ", ".join(filter(None, parts))


def get_result_key(record: Record, relative_path: str) -> ResultKey:
    """Return the key of a predictions file, from its name if `record` has no metadata for it."""
    if metadata := record.get("systems", {}).get(relative_path):
        return ResultKey(**metadata)
    stem = Path(relative_path).stem
    if match := re.fullmatch(r"((?:encoders-)?mcil)-(.+)-(before|after)", stem):
        return ResultKey(*match.groups())
    stage = {"mcil-baseline": "before", "mcil": "after"}.get(stem)
    return ResultKey("mcil", stage=stage) if stage else ResultKey(stem)


def read_point_record(directory: Path) -> Record | None:
    """Return `point.json`, or None unless `directory` is a finished point of a sweep."""
    path = directory / "point.json"
    keys = "notebook", "corpus", "parameters", "inputs"
    return read_record(path, *keys) if path.exists() else None


def compute_checksum(path: Path) -> str:
    """Return a file's SHA-256. In a CSV, line endings do not count, since Git may convert them."""
    content = path.read_bytes()
    if path.suffix == ".csv":
        content = content.replace(b"\r\n", b"\n")
    return hashlib.sha256(content).hexdigest()
