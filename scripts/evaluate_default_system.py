"""Cross-validate the default system on CREMA-D's acted emotions and votes, and publish both."""

import json
import shutil
from pathlib import Path

from sercore.cli.evaluate import evaluate_corpus
from sercore.encoders.presets import DEFAULT_SYSTEM
from sercore.results.records import (
    EVALUATION_RECORD,
    PREDICTIONS_FILE,
    ResultKey,
    compute_checksum,
    read_records,
)

ROOT = Path(__file__).parents[1]
CORPUS = "crema-d"
TARGETS = {"best": "labels", "best-votes": "votes"}


def main() -> None:
    for name, targets in TARGETS.items():
        directory = ROOT / "runs" / "figures" / f"{name}-{CORPUS}"
        summary, _ = evaluate_corpus(
            [CORPUS], system=DEFAULT_SYSTEM, targets=targets, out=directory,
            test=None, corrections=None, share_speakers=False,
        )  # fmt: skip
        print(summary, flush=True)
        path = f"figures/results/{CORPUS}/{name}.csv"
        (ROOT / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(directory / PREDICTIONS_FILE, ROOT / path)
        record = read_records(directory)[EVALUATION_RECORD] | {
            "systems": {path: ResultKey(name)._asdict()},
            "checksums": {path: compute_checksum(ROOT / path)},
            "results": [name],
            "files": [path],
        }
        record_path = ROOT / "figures" / "records" / f"{name}.{CORPUS}.json"
        record_path.write_text(json.dumps(record, indent=2) + "\n")


if __name__ == "__main__":
    main()
