import importlib
import os
import tempfile
from pathlib import Path

import click

from sercore.utils.devices import describe_compute_environment, select_device

GROUPS = (
    "features",
    "networks",
    "encoders",
    "gpu",
    "noise",
    "conversations",
    "toolkit",
    "kappa",
    "commands",
    "views",
    "scale",
)
SLOW_GROUPS = ("pool", "distillation", "cross_corpus")


@click.command()
@click.argument("groups", nargs=-1, type=click.Choice(GROUPS + SLOW_GROUPS))
def main(groups: tuple[str, ...]) -> None:
    """Run GROUPS on RAVDESS, or else on synthetic speech. The default omits `SLOW_GROUPS`."""
    print(describe_compute_environment(select_device()))
    for name in groups or GROUPS:
        with tempfile.TemporaryDirectory() as directory:
            os.environ.update(SERCORE_CACHE=f"{directory}/cache", TQDM_DISABLE="1")
            print(f"\n== {name}", flush=True)
            for line in importlib.import_module(f"benchmarks.{name}").run_benchmarks(
                Path(directory)
            ):
                print(line, flush=True)


if __name__ == "__main__":
    main()
