"""Build the wheel, install it in a new environment, and smoke-test its commands."""

import os
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).parents[1]


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:

        def run_command(*command: str | Path) -> None:
            variables = os.environ | {"SERCORE_CACHE": f"{directory}/cache"}
            subprocess.run(command, cwd=directory, env=variables, check=True)

        uv, environment = Path(sys.executable).with_name("uv"), Path(directory, "environment")
        wheel = ROOT / "dist" / f"sercore-{version('sercore')}-py3-none-any.whl"
        run_command(uv, "build", "--quiet", "--wheel", "--python", sys.executable, ROOT)
        run_command(uv, "venv", "--quiet", "--python", sys.executable, environment)
        constraints = (ROOT / "constraints.txt").as_uri()
        install_options = "--quiet", "--python", environment, "--constraint", constraints
        run_command(uv, "pip", "install", *install_options, wheel)

        sercore = environment / "bin" / "sercore"
        run_command(sercore, "init", "notebooks")
        run_command(sercore, "sweep", "notebooks/grids/laptop.toml", "--dry-run")
        options = "--corpus", "synthetic", "--profile", "smoke", "--out", "run"
        run_command(
            sercore, "run", "notebooks/05_emoception.ipynb", "07", "-p", "studies", "none", *options
        )
        run_command(sercore, "report", "run")
        load_model = "import sercore; sercore.Recogniser.load('pretrained')"
        run_command(environment / "bin" / "python", "-c", load_model)


if __name__ == "__main__":
    main()
