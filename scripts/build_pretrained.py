"""Train the model that `sercore predict pretrained` uses, and replace the one in the package."""

import shutil
from pathlib import Path

from sercore import Recogniser, load_corpus
from sercore.corpora.loading import LAYOUTS
from sercore.methods.model_directory import PRETRAINED_DIRECTORY

CORPORA = ["crema-d", "emodb"]
"""Their licences allow commercial use."""
CLASSES = "angry,happy,neutral,sad"
SYSTEM = "whisper-base:2-3"


def main() -> None:
    clips, credits = load_corpus(CORPORA, classes=CLASSES), []
    for layout in (LAYOUTS[name] for name in CORPORA):
        subset = clips[clips.corpus == layout.title]
        suffixes = " and ".join(sorted({Path(path).suffix for path in subset.path}))
        credits.append(
            f"{layout.title}, {len(subset):,} {suffixes} files of {subset.speaker.nunique()} "
            f"actors: {layout.credit}."
        )
    model = Recogniser(SYSTEM, device="cpu").fit_corpus(clips, credit=" ".join(credits))
    shutil.rmtree(PRETRAINED_DIRECTORY, ignore_errors=True)
    model.save(PRETRAINED_DIRECTORY)
    print((PRETRAINED_DIRECTORY / "README.md").read_text(encoding="utf-8"))


if __name__ == "__main__":
    main()
