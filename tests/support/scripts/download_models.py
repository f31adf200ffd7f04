"""Put each named model into Hugging Face's cache, unless it is there."""

import sys
import time
from contextlib import suppress
from pathlib import Path

from huggingface_hub import hf_hub_download, list_repo_files, try_to_load_from_cache

KINDS = (".json", ".txt", ".jinja", ".model", ".safetensors")
OTHER_RUNTIMES = ("onnx/", "openvino/", "runs/")
MARK = ".complete"
PAUSES = (2, 10, 30)


def is_there(model):
    config = try_to_load_from_cache(model, "config.json")
    return isinstance(config, str) and Path(config).with_name(MARK).exists()


def download(model):
    """File by file, since some mirrors cannot list a commit, as `snapshot_download` needs."""
    snapshot = Path(hf_hub_download(model, "config.json")).parent
    for name in list_repo_files(model):
        if name.endswith(KINDS) and not name.startswith(OTHER_RUNTIMES):
            hf_hub_download(model, name, revision=snapshot.name)
    (snapshot / MARK).touch()


for model in sys.argv[1:]:
    for pause in PAUSES:
        with suppress(OSError):
            if not is_there(model):
                download(model)
            break
        time.sleep(pause)
    else:
        download(model)
