"""A family of routes, and the parts of the gateway that its handlers use."""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from triton_vllm_client import Caller, Client
from triton_vllm_gateway.catalog import Catalog
from triton_vllm_gateway.keyed_request import KeyedRequest
from triton_vllm_gateway.keys.accounts import Accounts, UsageMeter
from triton_vllm_gateway.keys.demand import Demand
from triton_vllm_gateway.keys.store import ANONYMOUS, Key
from triton_vllm_gateway.names import with_only
from triton_vllm_gateway.settings import GatewaySettings
from triton_vllm_protocol.control import ModelStatus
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
        self, request: KeyedRequest, model: str, estimate: Callable[[], Demand]
    ) -> None:
        """Every handler that gives a model work comes through here, and then passes
        `request.labels` to the SDK. That is all that a key's limits and usage need."""
        key = request.key
        if meter := request.meter:  # it falls back, and is still one request
            meter.model = model
        else:
            wanted = estimate() if key.tokens_per_minute or key.tokens_per_month else Demand()
            request.reply_headers |= self.accounts.limits.admit(key, wanted, request.in_batch)
            request.meter = meter = UsageMeter(self.accounts, key, model, request.in_batch, wanted)
        scope = "/".join(filter(None, (self._scope(key), request.cache_scope)))
        turn = (request.caller_name, key.weight, scope)
        request.caller = Caller(*turn, meter.add_tokens, request.fingerprints)

    async def find(self, request: KeyedRequest, name: object, task: str = "generate") -> Target:
        """What answers to that name, if the key may use it."""
        if request.fallbacks:
            return request.fallbacks.pop(0)
        known = await self.resolve(request.key, name, task)
        if not self._may_ask_for(request.key, known):
            raise confined(request.key)
        target, *request.fallbacks = self.catalog.choose(known, request.fingerprint)
        return target

    async def resolve(self, key: Key, name: object, task: str = "generate") -> str:
        """As the catalog does, but its words may name models that are not this key's to know."""
        try:
            return await self.catalog.resolve(name, task)
        except NotFoundError:
            if not key.models:
                raise
            if name in key.models:
                raise NotFoundError(f"there is no model or adapter {brief(name)}") from None
            raise confined(key) from None

    def may_use(self, key: Key, target: Target) -> bool:
        """By whichever of its names a model or adapter was granted, or is asked for."""
        granted = (each.full_name for name in key.models for each in self.catalog.meanings(name))
        return not key.models or target.full_name in granted

    def usable(self, key: Key) -> list[Target]:
        return [each for each in self.catalog.listed if self._may_ask_for(key, each.name)]

    def visible_part(self, key: Key, status: ModelStatus) -> ModelStatus | None:
        """With only the adapters that the key may use. None if it may use nothing of the model."""
        if not key.models:
            return status
        granted = (each for name in key.models for each in self.catalog.meanings(name))
        own = {each.lora or "" for each in granted if each.status.name == status.name}
        return replace(with_only(status, own.__contains__), unloaded_models={}) if own else None

    def _may_ask_for(self, key: Key, name: str) -> bool:
        return not key.models or all(
            self.may_use(key, each) for each in self.catalog.meanings(name)
        )

    def _scope(self, key: Key) -> str:
        if key is ANONYMOUS or self.settings.share_prefix_cache:
            return ""
        return f"group {key.cache_group}" if key.cache_group else f"key {key.owner}"


def confined(key: Key) -> HttpRefusal:
    return HttpRefusal(403, f"this key may use only these models: {', '.join(key.models)}")
