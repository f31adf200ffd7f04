"""The tests' public models are downloaded once, and then used offline.

Otherwise every start of a server asks the hub some thirty questions, and fails with any of them.
"""

import os
import subprocess

from filelock import FileLock

from tests.support.runtime import CACHE, SCRIPTS, runtime_python
from tests.support.weights import CROSS_ENCODER, MINILM, SMOLLM, SMOLVLM, WHISPER


def download(*models):
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / "hub.lock"):
        line = [runtime_python(), SCRIPTS / "download_models.py", *models]
        subprocess.run(line, env=os.environ | {"HF_HUB_OFFLINE": "0"}, check=True)


def go_offline():
    """For this process and all that it starts."""
    if os.environ.get("HF_HUB_OFFLINE") != "1":
        download(SMOLLM, MINILM, SMOLVLM, CROSS_ENCODER, WHISPER)
        os.environ["HF_HUB_OFFLINE"] = "1"
