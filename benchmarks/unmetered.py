"""`llm-gateway` without keys, limits, usage or request metrics, for `benchmarks.teams` to beat."""

from triton_vllm_client import Caller
from triton_vllm_gateway.api import Api
from triton_vllm_gateway.cli import main
from triton_vllm_gateway.metrics import GatewayMetrics

CALLER = Caller("benchmark")  # one, as with a key, so that the scheduler has the same work


async def admit(self, request, name, task="generate"):
    request.caller = CALLER
    return await self.catalog.resolve(name, task)


if __name__ == "__main__":
    Api.admit = admit
    GatewayMetrics.count_request = lambda *_: None
    main()
