"""The writer of results, for notebooks, sweeps and `sercore evaluate`."""

__lazy_modules__ = ["safetensors.numpy", "sercore.results.figures", "sercore.results.fonts"]

import dataclasses
import json
import platform
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import safetensors.numpy
from numpy.typing import NDArray

from sercore.errors import SercoreError, require_choice
from sercore.results.compatibility import (
    get_configuration,
    lock_records,
    require_compatible_directory,
)
from sercore.results.figures import freeze_layout, remove_title, reuse_png_for_display
from sercore.results.fonts import apply_fallback_fonts
from sercore.results.recent_runs import record_last_run
from sercore.results.records import (
    METRICS_FILE,
    TIED_PREDICTIONS_FILE,
    Record,
    ResultKey,
    compute_checksum,
    read_records,
)
from sercore.tables import format_csv, write_predictions
from sercore.utils.paths import write_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from sercore.audio.features import FeatureSettings

_LIBRARIES = (
    "sercore", "torch", "torchvision", "transformers", "numpy", "scipy", "scikit-learn", "librosa",
    "soundfile", "soxr",
)  # fmt: skip


class ResultWriter:
    """Write results atomically, with a record of their inputs and checksums.

    Nothing is written before the first result. The directory's records are checked for
    compatibility on construction and before each write.

    Parameters
    ----------
    directory
        The output directory.
    name
        The name of the record, `records/<name>.json`.
    record
        The record's initial content, which includes `inputs` and `label`.
    clips
        The clip table, which is stored with any predictions.
    outputs
        Relative paths that will be written, and that another program could have created.
    plain_figures
        Save figures without their title and label, for a paper that has a caption.
    """

    def __init__(
        self,
        directory: Path,
        name: str,
        record: Record,
        clips: pd.DataFrame,
        *,
        outputs: Sequence[str] = (),
        plain_figures: bool = False,
    ) -> None:
        self.plain_figures = plain_figures
        self.directory, self.name, self.clips = directory, name, clips
        self._corpus, self._outputs = record["inputs"]["corpus"], outputs
        self._record: Record = json.loads(json.dumps(record, default=str))
        self._configuration = get_configuration(self._record, include_clips=True)
        self._saved_keys: dict[str, ResultKey] = {}
        require_compatible_directory(directory, name, self._configuration, outputs=outputs)
        # A rerun replaces files individually, so the record keeps listing the previous ones.
        previous = read_records(directory).get(name, {})
        libraries = {library: version(library) for library in _LIBRARIES}
        self.update_record(
            versions={"python": platform.python_version(), **libraries},
            results=previous.get("results", []),
            systems=previous.get("systems", {}) | self._record.get("systems", {}),
            checksums=previous.get("checksums", {}),
        )

    def update_record(self, **fields: Any) -> None:
        """Add `fields` to the record, such as the revisions of pretrained weights."""
        self._record.update(fields)

    def save_figure(self, figure: "Figure", name: str, *, label: str | None = None) -> None:
        """Write `figures/<corpus>/<name>.png` and `.pdf`, annotated with `label`.

        The default `label` names the run's corpus and profile. With `plain_figures`, the label and
        the title are omitted.
        """
        if self.plain_figures:
            remove_title(figure)
        else:
            label = label or self._record["label"]
            figure.text(1, -0.005, label, ha="right", va="top", size="small", color="0.35")
        apply_fallback_fonts(figure)
        with freeze_layout(figure) as bounds:
            for suffix, volatile_field in {"png": "Software", "pdf": "CreationDate"}.items():
                relative_path = f"figures/{self._corpus}/{name}.{suffix}"
                with self._write_output(relative_path, has_checksum=False) as path:
                    figure.savefig(path, bbox_inches=bounds, metadata={volatile_field: None})
        reuse_png_for_display(figure, self.directory / f"figures/{self._corpus}/{name}.png")

    def save_table(self, table: pd.DataFrame, name: str) -> None:
        """Write `figures/tables/<corpus>/<name>.csv`."""
        with self._write_output(f"figures/tables/{self._corpus}/{name}.csv") as path:
            path.write_text(format_csv(table, float_format="%.4f"), encoding="utf-8")

    def save_metrics(self, metrics: dict[str, Any]) -> None:
        """Write `metrics.json`."""
        with self._write_output(METRICS_FILE, has_checksum=False) as path:
            path.write_text(json.dumps(metrics, indent=2) + "\n")

    def save_predictions(
        self,
        predictions: pd.DataFrame,
        system: str,
        *,
        member: str | None = None,
        stage: str | None = None,
        embeddings: NDArray[Any] | None = None,
        saliency: "tuple[NDArray[Any], FeatureSettings] | None" = None,
    ) -> None:
        """Write a predictions table to `figures/results/<corpus>/`, and the clip table.

        Parameters
        ----------
        predictions
            The predictions table, of `n_clips` rows.
        system
            The system's name.
        member
            The committee member that made the predictions, or "majority" for the majority vote.
        stage
            "before" or "after" training on pseudo-labels.
        embeddings
            Penultimate-layer embeddings, of shape `(n_clips, n_features)`.
        saliency
            Saliency maps `(n_clips, n_rows, n_columns)`, and the settings of their input features.
        """
        if stage is not None:
            require_choice("stage", stage, ["before", "after"])
        key = ResultKey(system, member, stage)
        if (existing_key := self._saved_keys.get(key.stem, key)) != key:
            raise SercoreError(f"{key} and {existing_key} share {key.stem}.csv. Rename the system.")
        self.write_result(predictions, key, self._get_predictions_path(key))
        arrays, metadata = {}, {}
        if embeddings is not None:  # safetensors scrambles an array that is not in C order.
            arrays["embeddings"] = np.ascontiguousarray(embeddings, np.float16)
        if saliency is not None:
            arrays["saliency"] = np.ascontiguousarray(saliency[0], np.float16)
            metadata["features"] = json.dumps(dataclasses.asdict(saliency[1]))
        if arrays:
            with self._write_output(f"embeddings/{self._corpus}/{key.stem}.safetensors") as path:
                safetensors.numpy.save_file(arrays, path, metadata)

    def write_result(self, predictions: pd.DataFrame, key: ResultKey, relative_path: str) -> None:
        """Write the clip table, and `predictions` to `relative_path` with `key` as its metadata."""
        with self._write_output(f"clips/{self._corpus}/{self.name}.csv") as path:
            path.write_text(format_csv(self.clips, index=False), encoding="utf-8")
        with self._write_output(relative_path) as path:
            write_predictions(predictions, path)
            self._record["systems"][relative_path] = key._asdict()
            if relative_path == self._get_predictions_path(key):
                self.update_record(results=sorted({*self._record["results"], key.stem}))
        self._saved_keys[key.stem] = key
        record_last_run(self.directory)

    def write_tied_predictions(self, predictions: pd.DataFrame) -> None:
        """Write an evaluation's predictions for the clips that have votes but no label."""
        with self._write_output(TIED_PREDICTIONS_FILE) as path:
            write_predictions(predictions, path)

    def _get_predictions_path(self, key: ResultKey) -> str:
        return f"figures/results/{self._corpus}/{key.stem}.csv"

    @contextmanager
    def _write_output(self, relative_path: str, *, has_checksum: bool = True) -> Iterator[Path]:
        """Yield a temporary path, then write the record and rename the file to `relative_path`."""
        require_compatible_directory(
            self.directory, self.name, self._configuration, outputs=self._outputs
        )
        with ExitStack() as locks, write_atomically(self.directory / relative_path) as path:
            yield path
            locks.enter_context(lock_records(self.directory))  # Held until the file is renamed.
            if has_checksum:
                self._record["checksums"][relative_path] = compute_checksum(path)
            with write_atomically(self.directory / "records" / f"{self.name}.json") as record_path:
                record_path.write_text(json.dumps(self._record, indent=2) + "\n")
