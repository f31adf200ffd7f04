"""A client for language models that vLLM runs on Triton Inference Server."""

from triton_vllm_client._calls.relay import HttpReply
from triton_vllm_client._calls.stream import Stream
from triton_vllm_client._client import Client
from triton_vllm_client._request import Caller, Prompt
from triton_vllm_client._results import (
    Choice,
    Chunk,
    Classification,
    Completion,
    Embedding,
    Ranking,
    RetryReport,
    ScoredDocument,
    Segment,
    Tokenized,
    ToolCall,
    Transcript,
    Usage,
)
from triton_vllm_client._settings import TLS, Retry
from triton_vllm_client._sync.client import SyncClient
from triton_vllm_protocol.control import ModelStatus
from triton_vllm_protocol.errors import (
    DeadlineExceededError,
    FailedPreconditionError,
    InternalError,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    Reason,
    RequestCancelledError,
    ResourceExhaustedError,
    TritonVLLMError,
    UnavailableError,
)
from triton_vllm_protocol.events import Logprob
from triton_vllm_protocol.requests import Message

__all__ = [
    "TLS",
    "Caller",
    "Choice",
    "Chunk",
    "Classification",
    "Client",
    "Completion",
    "DeadlineExceededError",
    "Embedding",
    "FailedPreconditionError",
    "HttpReply",
    "InternalError",
    "InvalidArgumentError",
    "Logprob",
    "Message",
    "ModelStatus",
    "NotFoundError",
    "PermissionDeniedError",
    "Prompt",
    "Ranking",
    "Reason",
    "RequestCancelledError",
    "ResourceExhaustedError",
    "Retry",
    "RetryReport",
    "ScoredDocument",
    "Segment",
    "Stream",
    "SyncClient",
    "Tokenized",
    "ToolCall",
    "Transcript",
    "TritonVLLMError",
    "UnavailableError",
    "Usage",
]
