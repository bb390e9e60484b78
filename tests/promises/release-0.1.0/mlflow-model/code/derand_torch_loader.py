import sys
from pathlib import Path

sys.path.append(str(Path(__file__).with_name("derand_torch.zip")))

from derand_torch.export.mlflow_model import Served as _load_pyfunc
