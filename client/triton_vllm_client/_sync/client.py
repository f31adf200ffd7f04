"""`SyncClient`. Each call takes its signature and its documentation from `Client`'s."""

import atexit
import functools
import weakref
from collections.abc import Awaitable, Callable
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from triton_vllm_client._client import Client
from triton_vllm_client._sync.loop import THREAD, Waiter
from triton_vllm_client._sync.streams import SyncHttpReply, SyncIterator, SyncStream, entering

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Wrapped = TypeVar("_Wrapped")


def _constructor(
    init: Callable[Concatenate[Client, _P], None],
) -> Callable[Concatenate["SyncClient", _P], None]:
    @functools.wraps(init)
    def construct(self: "SyncClient", /, *args: Any, **kwargs: Any) -> None:
        self._client, self._waiter = Client(*args, **kwargs), Waiter()
        _CLIENTS.add(self)

    return construct


def _waiting(
    call: Callable[Concatenate[Client, _P], Awaitable[_T]],
) -> Callable[Concatenate["SyncClient", _P], _T]:
    @functools.wraps(call)
    def wait(self: "SyncClient", /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        return self._waiter.run(lambda: call(self._client, *args, **kwargs))

    return wait


def _wrapping(
    call: Callable[Concatenate[Client, _P], _T], wrap: Callable[[Waiter, _T], _Wrapped]
) -> Callable[Concatenate["SyncClient", _P], _Wrapped]:
    """For a call that returns something to read from."""

    @functools.wraps(call)
    def begin(self: "SyncClient", /, *args: _P.args, **kwargs: _P.kwargs) -> _Wrapped:
        async def on_the_loop() -> _T:
            return call(self._client, *args, **kwargs)

        return wrap(self._waiter, self._waiter.run(on_the_loop))

    return begin


class SyncClient:
    """`Client` without `await`, for scripts, threads and notebooks. Threads may share one.

    Ctrl-C aborts the requests of the call that it interrupts.
    """

    _client: Client
    _waiter: Waiter

    __init__ = _constructor(Client.__init__)
    generate = _waiting(Client.generate)
    stream = _wrapping(Client.stream, SyncStream)
    embed = _waiting(Client.embed)
    rerank = _waiting(Client.rerank)
    classify = _waiting(Client.classify)
    transcribe = _waiting(Client.transcribe)
    tokenize = _waiting(Client.tokenize)
    relay = _wrapping(Client.relay, entering(SyncHttpReply))
    infer = _wrapping(Client.infer, entering(SyncIterator[Any]))
    map = _waiting(Client.map)
    metadata = _waiting(Client.metadata)
    status = _waiting(Client.status)
    replicas = _waiting(Client.replicas)
    is_healthy = _waiting(Client.is_healthy)
    models = _waiting(Client.models)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Abort every thread's requests, which end as `RequestCancelledError`, and disconnect."""
        self._waiter.run(self._waiter.cancel_the_others)
        self._waiter.run(self._client.aclose)


_CLIENTS = weakref.WeakSet[SyncClient]()


@atexit.register
def _close_all() -> None:
    """A connection that just vanishes is the kind of ending that Triton bears worst."""
    for client in list(_CLIENTS) if THREAD.is_running else ():
        client.close()
