"""A family of routes, and the parts of the gateway that its handlers use."""

from dataclasses import dataclass
from typing import Final

from triton_vllm_client import Caller, Client
from triton_vllm_gateway.access.accounts import Accounts, Tab
from triton_vllm_gateway.catalog import Catalog
from triton_vllm_gateway.http.errors import HttpRefusal
from triton_vllm_gateway.http.request import ApiRequest
from triton_vllm_gateway.settings import GatewaySettings
from triton_vllm_gateway.store.keys import ANONYMOUS, Key
from triton_vllm_protocol.errors import NotFoundError
from triton_vllm_protocol.model_names import Target
from triton_vllm_protocol.values import brief

BACKGROUND_TIER: Final = "flex"
"""The `service_tier` of work that yields to all other work."""


@dataclass
class Api:
    client: Client
    catalog: Catalog
    settings: GatewaySettings
    accounts: Accounts

    async def admit(self, request: ApiRequest, name: object, task: str = "generate") -> Target:
        """Every handler that gives a model work comes through here, and then passes
        `request.labels` to the SDK. That is all that a key's rights, limits and usage need."""
        target = await self.find(request, name, task)
        self.open_tab(request, _full_name(target))
        return target

    def open_tab(self, request: ApiRequest, model: str) -> None:
        key = request.key
        if not request.in_batch:
            request.reply_headers |= self.accounts.limits.admit(key)
        request.tab = tab = Tab(self.accounts, key, model, not request.in_batch)
        request.caller = Caller(request.caller_name, key.weight, self._scope(key), tab.add_tokens)

    async def find(self, request: ApiRequest, name: object, task: str = "generate") -> Target:
        """For a handler that only tells of a model."""
        key = request.key
        try:
            target = await self.catalog.resolve(name, task)
        except NotFoundError:
            if not key.models:
                raise
            if name in key.models:  # the catalog's own words may name other models
                raise NotFoundError(f"there is no model or adapter {brief(name)}") from None
        else:
            if self.may_use(key, target):
                return target
        raise confined(key)

    def may_use(self, key: Key, target: Target) -> bool:
        """By whichever of its names a model or adapter was granted, or is asked for."""
        granted = filter(None, map(self.catalog.known, key.models))
        return not key.models or _full_name(target) in map(_full_name, granted)

    def _scope(self, key: Key) -> str:
        if key is ANONYMOUS or self.settings.share_prefix_cache:
            return ""
        return f"group {key.cache_group}" if key.cache_group else f"key {key.owner}"


def confined(key: Key) -> HttpRefusal:
    return HttpRefusal(403, f"this key may use only these models: {', '.join(key.models)}")


def _full_name(target: Target) -> str:
    return f"{target.status.name}:{target.lora}" if target.lora else target.status.name
