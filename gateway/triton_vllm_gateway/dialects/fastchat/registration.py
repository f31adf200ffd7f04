"""Keeps a FastChat controller informed of this worker."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any, Final

import httpx

logger: Final = logging.getLogger(__name__)

HEARTBEAT_SECONDS: Final = 5
"""Well within the 45 s that FastChat asks for, so a restart or a new adapter is soon noticed."""


async def stay_registered(
    controller: str, worker_name: str, get_status: Callable[[], Awaitable[dict[str, Any]]]
) -> None:
    registered_names = None
    in_trouble = False
    # The controller is a neighbour: a proxy that is meant for the internet must not carry this.
    async with httpx.AsyncClient(base_url=controller, timeout=10, trust_env=False) as http:

        async def post(path: str, **fields: Any) -> Any:
            reply = await http.post(path, json={"worker_name": worker_name, **fields})
            return reply.raise_for_status()

        async def is_known(queue_length: int) -> bool:
            reply = (await post("/receive_heart_beat", queue_length=queue_length)).json()
            return isinstance(reply, dict) and bool(reply.get("exist"))

        while True:
            status = await get_status()
            names = status["model_names"]
            try:
                if names != registered_names or not await is_known(status["queue_length"]):
                    await post("/register_worker", check_heart_beat=True, worker_status=status)
                    registered_names = names
                    logger.info("registered %r with the FastChat controller", names)
                in_trouble = False
            except (httpx.HTTPError, ValueError) as error:
                if not in_trouble:
                    logger.warning("the FastChat controller fails (%r); trying on", error)
                in_trouble = True
            await asyncio.sleep(HEARTBEAT_SECONDS)
