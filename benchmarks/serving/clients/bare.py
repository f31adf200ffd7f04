"""vLLM's `AsyncLLM` with nothing before it, fed token ids. Runs in the server's runtime."""

import itertools

from vllm import AsyncEngineArgs, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM

from benchmarks.serving.load import SAMPLING, LoadGenerator


class Generator(LoadGenerator):
    def __init__(self, settings, adapters):
        self.settings = settings
        self.adapters = {
            name: LoRARequest(name, id, folder)
            for id, (name, folder) in enumerate(adapters.items(), 1)
        }
        self.ids = map(str, itertools.count())

    async def open(self):
        arguments = AsyncEngineArgs(**self.settings, disable_log_stats=True)
        self.engine = AsyncLLM.from_engine_args(arguments)

    async def prepare(self, cell):
        prompts = [cell.prompt(index) for index in range(cell.requests)]
        rendered = await self.engine.renderer.render_cmpl_async([{"prompt": p} for p in prompts])
        self.rendered = dict(zip(prompts, rendered, strict=True))

    async def ask(self, prompt, adapter, on_text):
        kind = RequestOutputKind.DELTA if self.cell.streamed else RequestOutputKind.FINAL_ONLY
        sampling = SamplingParams(
            **SAMPLING, max_tokens=self.cell.max_tokens, output_kind=kind, skip_clone=True
        )
        rendered, lora = self.rendered[prompt], self.adapters.get(adapter)
        outputs = self.engine.generate(rendered, sampling, next(self.ids), lora_request=lora)
        async for output in outputs:
            if text := output.outputs[0].text:
                on_text(text)

    async def close(self):
        self.engine.shutdown()
