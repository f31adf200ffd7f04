"""The optional log of requests. Callers' text is cut and escaped, so it stays on one line."""

import logging

from triton_vllm_protocol.errors import TritonVLLMError
from triton_vllm_protocol.requests import Embed, Generate, Http, Request
from triton_vllm_server.config.settings import Settings
from triton_vllm_server.engine.interface import Job

_log = logging.getLogger(__name__)
_MAX_LABEL = 128
# These fields hold callers' words, as a prompt does.
_WORDY_FIELDS = frozenset({"stop", "bad_words", "structured_outputs", "cache_salt"})


def log_start(settings: Settings, job: Job, request: Request) -> None:
    line = f"request {job.label[:_MAX_LABEL]!r} began: {type(request).__name__.lower()}"
    if isinstance(request, Generate):
        shown = {key: value for key, value in request.sampling.items() if key not in _WORDY_FIELDS}
        line += f" {repr(shown)[: settings.max_log_len]}"
    elif isinstance(request, Http):
        line += f" {request.path[:_MAX_LABEL]!r}"
    if settings.log_prompts:
        line += f" prompt={str(_prompt(request))[: settings.max_log_len]!r}"
    _log.info(line)


def log_end(job: Job, error: TritonVLLMError | None) -> None:
    # The code alone: an error's text may quote the request.
    _log.info("request %r ended: %s", job.label[:_MAX_LABEL], error.code if error else "OK")


def _prompt(request: Request) -> object:
    if isinstance(request, Embed):
        return request.input
    if isinstance(request, Http):
        return request.body.decode(errors="replace")
    if isinstance(request, Generate) and request.token_ids is not None:
        return request.token_ids
    return request.text or request.messages or ""
