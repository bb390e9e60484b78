import os

os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "ORT_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}
os.environ.pop("MLFLOW_TRACKING_URI", None)
