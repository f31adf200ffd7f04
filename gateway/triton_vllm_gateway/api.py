"""A family of routes, and the parts of the gateway that its handlers use."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Final

from triton_vllm_client import Caller, Client
from triton_vllm_gateway.access import demand
from triton_vllm_gateway.access.accounts import Accounts, Tab
from triton_vllm_gateway.access.demand import Demand
from triton_vllm_gateway.catalog import Catalog
from triton_vllm_gateway.http.errors import HttpRefusal
from triton_vllm_gateway.http.request import ApiRequest
from triton_vllm_gateway.settings import GatewaySettings
from triton_vllm_gateway.store.keys import ANONYMOUS, Key
from triton_vllm_protocol.errors import NotFoundError
from triton_vllm_protocol.model_names import Target
from triton_vllm_protocol.tasks import COUNT_MESSAGES, COUNT_RESPONSE, ROUTES
from triton_vllm_protocol.values import brief

BACKGROUND_TIER: Final = "flex"
"""The `service_tier` of work that yields to all other work."""


_ONLY_COUNTING: Final = ("/tokenize", "/detokenize", "/count_token", COUNT_MESSAGES, COUNT_RESPONSE)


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
        fields = request.fields if task == "generate" else None
        self.open_tab(request, target.full_name, fields, target.status.context_length)
        return target

    def open_tab(
        self,
        request: ApiRequest,
        model: str,
        generation: Callable[[], Mapping[str, Any]] | None,
        context: int,
    ) -> None:
        """`generation` gives the fields of a request for text."""
        key, wanted = request.key, Demand()
        if not request.in_batch:
            if key.tokens_per_minute:
                wanted = self._demand(request, generation, context)
            request.reply_headers |= self.accounts.limits.admit(key, wanted)
        request.tab = tab = Tab(self.accounts, key, model, not request.in_batch, wanted)
        request.caller = Caller(
            request.caller_name, key.weight, self._scope(key), tab.add_tokens, request.fingerprints
        )

    def _demand(
        self, request: ApiRequest, generation: Callable[[], Mapping[str, Any]] | None, context: int
    ) -> Demand:
        path, body = request.scope["path"], request.content
        if path in _ONLY_COUNTING:
            return Demand()
        if ROUTES.get(path) == "transcribe":  # a recording's size says nothing of its words
            return Demand(1, context)
        if generation is None:
            return demand.of_input(body)
        default = self.settings.default_max_tokens
        return demand.of_generation(path, body, generation(), context, default)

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
        return not key.models or target.full_name in (each.full_name for each in granted)

    def _scope(self, key: Key) -> str:
        if key is ANONYMOUS or self.settings.share_prefix_cache:
            return ""
        return f"group {key.cache_group}" if key.cache_group else f"key {key.owner}"


def confined(key: Key) -> HttpRefusal:
    return HttpRefusal(403, f"this key may use only these models: {', '.join(key.models)}")
