"""Questions and orders beside the work: JSON in `control`, answered once in `control_reply`."""

from typing import Final

from msgspec import Struct

from triton_vllm_protocol.sizes import MAX_JSON_ITEMS, MAX_PROMPT_BYTES

DRAIN_FILE_VARIABLE: Final = "TRITON_VLLM_DRAIN_FILE"
"""Names a path in Triton's environment. Once that file exists, models take no new work.
It is a file, not an order, so that no network client can drain a server."""


class GetStatus(Struct, tag_field="op", tag="status"):
    """Answered with a `ModelStatus` in every state, under any load, and never logged or counted."""

    version: int | None = None  # the asker's `carrier.VERSION`, if the server is to refuse another


class Abort(Struct, tag_field="op", tag="abort"):
    """End the plain requests that were sent with these `abort_token`s. Answered with `{}`."""

    tokens: list[str]


class Upload(Struct, tag_field="op", tag="upload"):
    """A step of `uploads`, which only a gateway can sign. Answered with what is `Wanted` next."""

    order: bytes
    signature: bytes


Question = GetStatus | Upload
Control = Question | Abort


class ModelStatus(Struct, frozen=True, kw_only=True):
    """What a model is and how it is doing."""

    name: str
    state: str  # "serving", "sleeping", "waking", "recovering", "failed" or "draining"
    detail: str = ""  # why it is not serving, or why its changed settings are not
    removed: bool = False  # it drains because its folder is gone, and Triton has yet to notice
    is_loading: bool = False  # a new engine is on its way, and making progress
    task: str  # of `tasks.TASKS`, or "other" for another backend's model
    other_tasks: tuple[str, ...] = ()  # a reranker also classifies, for one
    pipeline_inputs: tuple[str, ...] = ()  # the tensors, if it is reached by plain ones alone
    source: str  # the Hugging Face id, or the folder's last part; never a server path
    context_length: int
    takes_images: bool = False
    adapters: tuple[str, ...] = ()
    broken_adapters: tuple[str, ...] = ()
    adapter_faults: dict[str, str] = {}  # why an adapter's files as they stand do not serve
    uploads: dict[str, str] = {}  # the version that it has taken up of each uploaded adapter
    default_adapter: str | None = None
    fingerprints: dict[str, str] = {}  # by adapter, with "" for the base model; none while asleep
    deployments: tuple[str, ...] = ()  # the names of those that its replicas belong to
    unloaded_models: dict[str, str] = {}  # why the server's other models did not load
    open_requests: int = 0  # admitted and not ended
    open_responses: int = 0  # Triton requests not yet closed, apart from control requests
    max_running: int = 0  # the requests that its engines can run at once
    running: int = 0
    waiting: int = 0  # in its engine, or for one
    kv_cache_usage: float = 0.0
    prompt_tokens: int = 0
    generated_tokens: int = 0
    prefix_cache_queries: int = 0
    prefix_cache_hits: int = 0
    engine_restarts: int = 0
    memory_bytes: int = 0  # that its engine holds, on each of its GPUs or in main memory
    max_json_items: int = MAX_JSON_ITEMS  # so that a gateway need not parse what would be refused
    max_prompt_bytes: int = MAX_PROMPT_BYTES  # nor send it
    max_request_bytes: int | None = None  # set only by a gateway
    is_alias: bool = False  # likewise
    protocol: int = 0  # the server's `carrier.VERSION`

    @property
    def tasks(self) -> tuple[str, ...]:
        return (self.task, *self.other_tasks)

    def fingerprint(self, adapter: str | None) -> str | None:
        """That of a request's answer. As in a request, None is the default adapter."""
        return self.fingerprints.get((self.default_adapter or "") if adapter is None else adapter)

    @property
    def healthy(self) -> bool:
        """Whether it takes requests. The first one wakes a model that sleeps."""
        return self.state in ("serving", "sleeping", "waking")
