"""What must be true of the stub's process before vLLM is imported."""

import functools
import locale
import os

from triton_vllm_server.config.placement import Placement
from triton_vllm_server.config.settings import SettingsError
from triton_vllm_server.engine.tether import tether_spawned_processes
from triton_vllm_server.engine.versions import check_if_untested, check_versions

_DEFAULTS = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_MAX_STOP_STRINGS": "256",  # for the HTTP routes, as many as the tensors take
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # a fork would inherit the stub's threads and locks
    "VLLM_MEDIA_URL_ALLOW_REDIRECTS": "0",  # a redirect would lead past allowed_media_domains
}


@functools.cache
def prepare_process(placement: Placement) -> None:
    version = check_versions()
    locale.setlocale(locale.LC_CTYPE, "C.UTF-8")  # the stub starts in ASCII, whatever LC_ALL says
    tether_spawned_processes()
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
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
