"""What must be true of an engine's process before it uses vLLM."""

import os

from triton_vllm_server.config.placement import Placement
from triton_vllm_server.config.settings import SettingsError
from triton_vllm_server.engine.versions import check_if_untested, check_versions

_DEFAULTS = {
    # OpenMP's threads spin 300,000 times for each other. When another program has a core, they
    # wait so for a thread that is not running, and a step takes ten times as long.
    "GOMP_SPINCOUNT": "5000",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_MAX_STOP_STRINGS": "256",  # for a chat, as many as any request may have
    "VLLM_MEDIA_URL_ALLOW_REDIRECTS": "0",  # a redirect would lead past allowed_media_domains
}


def set_defaults() -> None:
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)


def prepare_engine(placement: Placement) -> None:
    version = check_versions()
    set_defaults()
    if placement.visible_gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = _device_names(placement.visible_gpus)
    check_if_untested(version)


def _device_names(gpus: tuple[int, ...]) -> str:
    """Triton numbers the GPUs that it sees, which may be only some of the machine's."""
    if not (visible := os.environ.get("CUDA_VISIBLE_DEVICES")):
        return ",".join(map(str, gpus))
    names = visible.split(",")
    if max(gpus) >= len(names):
        raise SettingsError(
            f"config.pbtxt names GPU {max(gpus)}, but CUDA_VISIBLE_DEVICES={visible} leaves "
            f"Triton only those from 0 to {len(names) - 1}"
        )
    return ",".join(names[gpu] for gpu in gpus)
