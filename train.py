"""The same as `derand train`. Try `python train.py +strategy=varbin`."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

from derand_torch.app.cli import main

if __name__ == "__main__":
    # scripts/run installs the dependencies in .venv, which need not be activated.
    environment = Path(__file__).resolve().parent / ".venv"
    if not all(map(find_spec, ("lightning", "hydra", "mlflow"))):
        python = environment / "bin" / "python"
        if not python.exists() or Path(sys.prefix) == environment:
            sys.exit("The dependencies are not installed. Run scripts/run, which takes the same arguments.")
        os.execv(python, [str(python), *sys.argv])
    sys.exit(main(["train", *sys.argv[1:]]))
