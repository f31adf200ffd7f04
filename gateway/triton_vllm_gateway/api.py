"""A family of routes, and the parts of the gateway that its handlers use."""

from dataclasses import dataclass

from triton_vllm_client import Client
from triton_vllm_gateway.catalog import Catalog
from triton_vllm_gateway.settings import GatewaySettings


@dataclass
class Api:
    client: Client
    catalog: Catalog
    settings: GatewaySettings
