"""A family of routes, and the parts of the gateway that its handlers use."""

from dataclasses import dataclass
from typing import Final

from triton_vllm_client import Client
from triton_vllm_gateway.catalog import Catalog
from triton_vllm_gateway.settings import GatewaySettings

BACKGROUND_TIER: Final = "flex"
"""The `service_tier` of work that yields to all other work."""


@dataclass
class Api:
    client: Client
    catalog: Catalog
    settings: GatewaySettings
