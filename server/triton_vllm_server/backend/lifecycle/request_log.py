"""The optional log of requests, a line for each. Callers' text is cut and escaped."""

import json
import logging
import time
from typing import Any, Final

from triton_vllm_protocol.errors import TritonVLLMError
from triton_vllm_protocol.requests import Embed, Generate, Http, Request
from triton_vllm_server.config.settings import Settings
from triton_vllm_server.engine.interface import Job

_log = logging.getLogger(__name__)
_MAX_LABEL: Final = 128
# These fields hold callers' words, as a prompt does.
_WORDY_FIELDS: Final = frozenset({"stop", "bad_words", "structured_outputs", "cache_salt"})


def log_request(
    settings: Settings, model: str, job: Job, request: Request | None, error: TritonVLLMError | None
) -> None:
    """`request` is None where it could not be read."""
    usage = job.usage
    fields: dict[str, Any] = {
        "id": job.label[:_MAX_LABEL],
        "caller": job.caller[:_MAX_LABEL],
        "class": job.work_class,
        "model": model,
        "kind": request.path[:_MAX_LABEL] if isinstance(request, Http) else _kind(request),
        "prompt_tokens": usage.prompt_tokens,
        "output_tokens": usage.output_tokens,
        "ending": error.code if error else usage.finish_reason or "OK",  # a message may quote it
        "queue_seconds": _since(job.arrived, usage.scheduled),
        "first_token_seconds": _since(job.arrived, usage.first_token),
        "total_seconds": _since(job.arrived, time.monotonic()),
    }
    if isinstance(request, Generate):
        shown = {key: value for key, value in request.sampling.items() if key not in _WORDY_FIELDS}
        fields["sampling"] = repr(shown)[: settings.max_log_len]
    if settings.log_prompts and request is not None:
        fields["prompt"] = str(_prompt(request))[: settings.max_log_len]
    if settings.log_format == "json":
        _log.info("%s", json.dumps(fields))
    else:
        _log.info("request %s", " ".join(f"{name}={value!r}" for name, value in fields.items()))


def _kind(request: Request | None) -> str:
    return "malformed" if request is None else type(request).__name__.lower()


def _since(start: float, moment: float | None) -> float | None:
    return None if moment is None else round(max(moment - start, 0), 4)


def _prompt(request: Request) -> object:
    if isinstance(request, Embed):
        return request.input
    if isinstance(request, Http):
        return request.body.decode(errors="replace")
    if isinstance(request, Generate) and request.token_ids is not None:
        return request.token_ids
    return request.text or request.messages or ""
