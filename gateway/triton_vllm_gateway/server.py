"""Puts the parts together and runs them under uvicorn until a signal comes."""

import asyncio
import gc
import logging
import math
import multiprocessing
import os
import signal
import socket
import sys
from argparse import Namespace
from contextlib import AsyncExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from typing import Final

import uvicorn
from starlette.routing import Router
from starlette.types import ASGIApp

from triton_vllm_client import Client, Retry
from triton_vllm_client.connection_flags import connection_options
from triton_vllm_gateway.dialects.fastchat.registration import stay_registered
from triton_vllm_gateway.http.connection import Connection
from triton_vllm_gateway.settings import GatewaySettings
from triton_vllm_gateway.store.database import FAULTS, Database
from triton_vllm_gateway.workers import run_workers
from triton_vllm_protocol.errors import TritonVLLMError

logger: Final = logging.getLogger(__name__)

_SWITCH_SECONDS: Final = 0.0005  # the longest that the loop waits for a thread with a large body
_BACKLOG: Final = 4096
_KEEP_ALIVE_SECONDS: Final = 75  # longer than clients and load balancers keep an idle connection


def run(args: Namespace, settings: GatewaySettings) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    _set_up_uvicorn_logs()
    _allow_many_connections()
    # What is wrong with the flags must show once, and not in worker after worker.
    Client(args.url, api_key="", **connection_options(args))
    _configure(Router(), args)
    with closing(Database(args.database)) as database:
        if args.database and database.file:
            _try_file(database)
    with suppress(KeyboardInterrupt), _listen(args.host, args.port) as listener:
        if args.grpc_port is not None:  # gRPC itself would share a port that is in use
            with _listen(args.host, args.grpc_port) as trial:
                settings = replace(settings, grpc_port=trial.getsockname()[1])
        work = partial(_work, args, settings, listener)
        run_workers(args.workers, work) if args.workers > 1 else work(0)


def _work(args: Namespace, settings: GatewaySettings, listener: socket.socket, number: int) -> None:
    from triton_vllm_gateway.app import GatewayApp  # only now: see `SHARED_METRICS_VARIABLE`
    from triton_vllm_gateway.grpc.server import serving_grpc

    sys.setswitchinterval(_SWITCH_SECONDS)
    database = Database(args.database)
    retry = Retry(max_wait=args.max_wait, connect_wait=args.max_wait, resume_wait=args.resume_wait)
    client = Client(args.url, api_key="", retry=retry, **connection_options(args))
    patient = Retry(max_wait=math.inf, connect_wait=math.inf, batch_job=True)
    batch_client = Client(args.url, api_key="", retry=patient, **connection_options(args))
    app = GatewayApp(client, batch_client, database, settings)
    server = uvicorn.Server(_configure(app.asgi, args))

    async def serve() -> None:
        address = _address(listener, args)
        async with client, batch_client, app.running(), AsyncExitStack() as stack:
            if args.controller_address and not args.no_register and number == 0:
                name = args.worker_address or address
                registration = stay_registered(args.controller_address, name, app.fastchat.status)
                stack.callback(asyncio.create_task(registration).cancel)
            # uvicorn raises a signal again after stopping for it, which must not end the process.
            for stop in (signal.SIGINT, signal.SIGTERM):
                signal.signal(stop, server.handle_exit)
            gc.freeze()  # what is loaded by now need not be scanned again under load
            if parent := multiprocessing.parent_process():  # which may be killed
                asyncio.get_running_loop().add_reader(parent.sentinel, os._exit, 1)
            if settings.grpc_port:
                place = f"{_bracketed(listener.getsockname()[0])}:{settings.grpc_port}"
                door = serving_grpc(app.grpc, place, args, lambda: server.should_exit)
                await stack.enter_async_context(door)
                if number == 0:
                    logger.info("serving gRPC at %s", place)
            if number == 0:
                logger.info("listening on %s", address)
            await server.serve([listener])
            # uvicorn has cancelled what outlasted the grace period. Let those requests say so.
            if requests := server.server_state.tasks:
                await asyncio.wait(requests, timeout=2)

    runner = asyncio.Runner(loop_factory=server.config.get_loop_factory())
    with suppress(KeyboardInterrupt), closing(database), runner:
        runner.run(serve())


def _try_file(database: Database) -> None:
    """A named file that cannot be used is a mistake, where a server may be just away."""
    try:
        with database.transaction(writes=True):
            pass
    except FAULTS as fault:
        raise TritonVLLMError(f"cannot use {database.explain(fault)}") from None


def _configure(app: ASGIApp, args: Namespace) -> uvicorn.Config:
    config = uvicorn.Config(
        app,
        interface="asgi3",
        http=Connection,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=args.shutdown_timeout,
        ssl_certfile=args.https_cert,
        ssl_keyfile=args.https_key,
    )
    try:
        config.load()
    except OSError as error:
        files = " and ".join(str(file) for file in (args.https_cert, args.https_key) if file)
        reason = f"cannot load a certificate and its key from {files}: {error}"
        raise TritonVLLMError(reason) from None
    return config


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise TritonVLLMError(f"cannot listen on {host} port {port}: {error.strerror}") from None


def _address(listener: socket.socket, args: Namespace) -> str:
    scheme = "https" if args.https_cert else "http"
    return f"{scheme}://{_bracketed(args.host)}:{listener.getsockname()[1]}"


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _set_up_uvicorn_logs() -> None:
    # That is how a failed `/generate` stream is broken on purpose, and the app has logged why.
    logging.getLogger("uvicorn.error").addFilter(
        lambda record: "without completing response" not in str(record.msg)
    )


def _allow_many_connections() -> None:
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 1 << 16)), hard))
