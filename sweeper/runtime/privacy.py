"""Keeps the libraries from calling outside hosts unasked."""

import os

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",  # Ray otherwise reports that reports are off
    "RAY_DATA_USAGE_DISABLED": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "DO_NOT_TRACK": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",  # `datasets` would report even a local file's loading
    "USE_HUB_KERNELS": "0",
}


def silence_libraries() -> None:
    """Turn telemetry off. Ray, MLflow and the hub client read these switches on import, so call this first."""
    os.environ.update(QUIET)
