"""Mends seeded sampling for prompts that take more than one step.

vLLM samples for such a request in every step, then throws the token away and rewinds the request's
generator. A CPU's generator cannot be rewound, and the attempt kills the engine.
Releases to 0.33 need it, for their V1 runner.
"""

from typing import Any

from vllm.v1.worker.cpu_worker import CPUWorker


class SeedKeepingWorker(CPUWorker):  # type: ignore[misc]
    def sample_tokens(self, grammar_output: Any) -> Any:
        runner = self.model_runner
        if not hasattr(runner, "discard_request_mask"):  # the V2 runner has no generators
            return super().sample_tokens(grammar_output)
        generators, discarded = runner.input_batch.generators, runner.discard_request_mask.np
        resting = {row: generators.pop(row) for row in list(generators) if discarded[row]}
        try:
            return super().sample_tokens(grammar_output)
        finally:
            generators.update(resting)
