"""End-to-end cross-validation from audio files, against nkululeko."""

import configparser
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.clips import write_wav_corpus
from benchmarks.timing import SERCORE, format_comparison, time_command
from sercore.corpora.splits import subsample_clips
from sercore.utils.cache import use_temporary_cache

# nkululeko needs praat-parselmouth, which has no build for Python 3.15.
PYTHON, RELEASE = "3.14", "nkululeko==1.14.1"


def install_nkululeko() -> Path:
    """Install nkululeko in a separate environment under `sys.prefix`; return its interpreter."""
    uv, environment = Path(sys.executable).with_name("uv"), Path(sys.prefix, "nkululeko")
    subprocess.run(
        [uv, "venv", "-q", "--allow-existing", "--python", PYTHON, environment], check=True
    )
    options = "-q", "--compile-bytecode", "--python", environment
    subprocess.run([uv, "pip", "install", *options, RELEASE, "torch"], check=True)
    return environment / "bin" / "python"


def run_benchmarks(directory: Path) -> Iterator[str]:
    # nkululeko's Whisper assumes a sample rate of 16 kHz.
    clips, python = write_wav_corpus(directory / "audio", rate=16000), install_nkululeko()
    for features, feature_name, clips_per_class, systems in [
        ("whisper-tiny", "whisper-tiny", 2, ["whisper-tiny"]),
        ("os", "openSMILE", None, ["whisper-tiny:1", "whisper-tiny"]),
    ]:
        subset = subsample_clips(clips, max_speakers=None, clips_per_class=clips_per_class)
        subset = subset[["path", "emotion", "speaker", "fold"]]
        (workspace := directory / features).mkdir()
        subset.to_csv(workspace / "sercore.csv", index=False)
        subset.rename(columns={"path": "file"}).to_csv(workspace / "nkululeko.csv", index=False)
        experiment = configparser.ConfigParser()
        # Its last step, pickling the experiment, fails on Whisper.
        experiment["EXP"] = {"root": ".", "name": "experiment", "save": "False"}
        experiment["DATA"] = {
            "databases": "['clips']", "clips": "nkululeko.csv", "clips.type": "csv",
            "clips.absolute_path": "True", "clips.split_strategy": "train",
            "target": "emotion", "labels": str(sorted(set(subset.emotion))),
        }  # fmt: skip
        experiment["FEATS"] = {"type": str([features]), "scale": "standard"}
        fold_count = str(subset.fold.nunique())
        experiment["MODEL"] = {
            "type": "svm",
            "logo": fold_count,
            "class_weight": "True",
            "C_val": "1",
        }
        with (workspace / "experiment.ini").open("w") as file:
            experiment.write(file)

        baseline = time_command(
            python, "-m", "nkululeko.nkululeko", "--config", "experiment.ini", cwd=workspace
        )
        log = "".join(path.read_text() for path in workspace.glob("experiment/**/*.log"))
        baseline_ua = float(re.findall(r"LOGO: \d+ folds: mean ([\d.]+)", log)[0])
        for index, system in enumerate(systems):
            options = "--system", system, "--device", "cpu", "--out", str(index)
            with use_temporary_cache():
                measurement = time_command(
                    SERCORE, "evaluate", "sercore.csv", *options, cwd=workspace
                )
            ua = json.loads((workspace / str(index) / "metrics.json").read_text())["UA"]["value"]
            assert ua >= baseline_ua
            label = f"sercore evaluate, {system} on {len(subset):,} clips"
            check = f"UA {ua:.1%} and {baseline_ua:.1%}."
            baseline_name = f"nkululeko with {feature_name}, SVM"
            yield format_comparison(
                label, measurement, baseline_name, baseline, target=2, check=check
            )
