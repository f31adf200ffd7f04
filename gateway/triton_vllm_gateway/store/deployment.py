"""Whose stored data a gateway reaches, where several deployments share a database.

Nobody chose to share the default database, so there each server's data is its own. A database that
its operator named is common to all its gateways, unless they have a `--deployment`.
"""

import logging
from dataclasses import dataclass
from typing import Final

from triton_vllm_gateway.catalog import Catalog
from triton_vllm_gateway.store import tables
from triton_vllm_gateway.store.database import Database
from triton_vllm_gateway.store.tables import Owner
from triton_vllm_protocol.errors import TritonVLLMError, UnavailableError

logger: Final = logging.getLogger(__name__)


@dataclass
class Deployment:
    catalog: Catalog
    database: Database
    given: str | None

    @property
    def name(self) -> str:
        """What new rows get, as far as is known now."""
        served = self.catalog.deployments if self.database.is_default else None
        return self.given or min(served or [""])

    async def owner(self, key: str) -> Owner:
        """`key` is a `Key.owner`. Raises `UnavailableError` while the deployment is not known."""
        if self.given:
            return Owner(key, self.given, self.catalog.reach)
        await self.catalog.freshen()
        if self.catalog.deployments is None and self.database.is_default:
            try:
                await self.catalog.refresh()
            except TritonVLLMError as error:
                why = "the gateway learns from its server whose stored data it may reach"
                raise UnavailableError(f"{why}, but {error.message}") from None
        return Owner(key, self.name, self.catalog.reach)

    async def tell_of_others(self) -> None:
        """So that nobody takes their data for lost after a change of models."""
        own = (await self.owner("")).deployments
        if self.database.exists and (others := await self.database.read(tables.deployments) - own):
            logger.info(
                "this is deployment %r; --deployment NAME reaches the stored data of another: %s",
                max(own),
                ", ".join(map(repr, sorted(others))),
            )
