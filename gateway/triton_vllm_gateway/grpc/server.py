"""The gRPC port, with reflection and the standard health service beside Triton's."""

import asyncio
from argparse import Namespace
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Final

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from triton_vllm_gateway.grpc.service import SERVICE, InferenceService
from triton_vllm_protocol.errors import TritonVLLMError

_ENVELOPE_BYTES: Final = 2 << 20  # above the requests that the SDK sends together
_HEALTH_SECONDS: Final = 2
_TICK: Final = 0.1


@asynccontextmanager
async def serving_grpc(
    service: InferenceService, address: str, args: Namespace, is_stopping: Callable[[], bool]
) -> AsyncIterator[None]:
    """Once it `is_stopping`, open requests get `--shutdown-timeout`, and leaving waits for them."""
    server = grpc.aio.server(
        handlers=[service.handler()],
        options=[
            (
                "grpc.max_receive_message_length",
                min(args.max_body_bytes + _ENVELOPE_BYTES, 2**31 - 1),
            ),
            ("grpc.max_send_message_length", -1),
            ("grpc.so_reuseport", int(args.workers > 1)),
            ("grpc.keepalive_time_ms", 60_000),  # so that a vanished client's work is aborted
            ("grpc.keepalive_permit_without_calls", 1),
            ("grpc.http2.min_ping_interval_without_data_ms", 5000),
        ],
    )
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    names = (SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME)
    reflection.enable_server_reflection(names, server)
    try:
        if args.https_cert:
            pair = ((args.https_key or args.https_cert).read_bytes(), args.https_cert.read_bytes())
            server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        else:
            server.add_insecure_port(address)
    except RuntimeError:
        raise TritonVLLMError(f"cannot serve gRPC on {address}") from None
    await server.start()

    async def report() -> None:
        """The empty name stands for the gateway, and the service's for its models."""
        states = health_pb2.HealthCheckResponse
        while True:
            serves = await service.models.catalog.state() == "serving"
            await checks.set(SERVICE.full_name, states.SERVING if serves else states.NOT_SERVING)
            await asyncio.sleep(_HEALTH_SECONDS)

    async def stop() -> None:
        while not is_stopping():
            await asyncio.sleep(_TICK)
        await checks.enter_graceful_shutdown()
        stopped = asyncio.create_task(server.stop(args.shutdown_timeout))
        await service.drain(args.shutdown_timeout)
        await server.stop(_TICK)  # or a health watch would use up the whole time
        await stopped

    reporting, stopping = asyncio.create_task(report()), asyncio.create_task(stop())
    try:
        yield
        await stopping
    finally:
        reporting.cancel()
        stopping.cancel()
        await server.stop(None)
