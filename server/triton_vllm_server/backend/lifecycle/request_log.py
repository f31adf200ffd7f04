"""The optional log of requests, a line for each. Callers' text is cut and escaped."""

import json
import logging
import time
from typing import Any, Final

from triton_vllm_protocol.errors import TritonVLLMError
from triton_vllm_protocol.requests import Chat, Generate, Request
from triton_vllm_protocol.wire.jobs import Job
from triton_vllm_server.config.settings import Settings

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
        "kind": "malformed" if request is None else type(request).__name__.lower(),
        "prompt_tokens": usage.prompt_tokens,
        "output_tokens": usage.output_tokens,
        "ending": error.code if error else usage.finish_reason or "OK",  # a message may quote it
        "queue_seconds": _since(job.arrived, usage.scheduled),
        "first_token_seconds": _since(job.arrived, usage.first_token),
        "total_seconds": _since(job.arrived, time.monotonic()),
    }
    if isinstance(request, Generate):
        harmless = {
            key: value for key, value in request.sampling.items() if key not in _WORDY_FIELDS
        }
        fields["sampling"] = repr(harmless)[: settings.max_log_len]
    if settings.log_prompts and request is not None:
        shown = [each.messages if isinstance(each, Chat) else each for each in request.prompts]
        fields["prompt"] = str(shown[0] if len(shown) == 1 else shown)[: settings.max_log_len]
    if settings.log_format == "json":
        _log.info("%s", json.dumps(fields))
    else:
        _log.info("request %s", " ".join(f"{name}={value!r}" for name, value in fields.items()))


def _since(start: float, moment: float | None) -> float | None:
    return None if moment is None else round(max(moment - start, 0), 4)
