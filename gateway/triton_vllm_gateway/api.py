"""A family of routes, and the parts of the gateway that its handlers use."""

from collections.abc import Callable
from dataclasses import dataclass

from triton_vllm_client import Caller, Client
from triton_vllm_gateway.catalog import Catalog
from triton_vllm_gateway.http.request import ApiRequest
from triton_vllm_gateway.keys.accounts import Accounts, UsageMeter
from triton_vllm_gateway.keys.demand import Demand
from triton_vllm_gateway.keys.store import ANONYMOUS, Key
from triton_vllm_gateway.settings import GatewaySettings
from triton_vllm_protocol.dialects.errors import HttpRefusal
from triton_vllm_protocol.errors import NotFoundError
from triton_vllm_protocol.model_names import Target
from triton_vllm_protocol.values import brief


@dataclass
class Api:
    client: Client
    catalog: Catalog
    settings: GatewaySettings
    accounts: Accounts

    def start_metering(
        self, request: ApiRequest, model: str, estimate: Callable[[], Demand]
    ) -> None:
        """Every handler that gives a model work comes through here, and then passes
        `request.labels` to the SDK. That is all that a key's limits and usage need."""
        key, wanted = request.key, Demand()
        if not request.in_batch:
            if key.tokens_per_minute:
                wanted = estimate()
            request.reply_headers |= self.accounts.limits.admit(key, wanted)
        request.meter = meter = UsageMeter(self.accounts, key, model, not request.in_batch, wanted)
        request.caller = Caller(
            request.caller_name,
            key.weight,
            self._scope(key),
            meter.add_tokens,
            request.fingerprints,
        )

    async def find(self, request: ApiRequest, name: object, task: str = "generate") -> Target:
        """The model of that name, if the key may use it."""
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
