"""Our SDK, as a service would use it."""

from benchmarks.serving.load import SAMPLING, LoadGenerator
from triton_vllm_client import Client, Retry


class Generator(LoadGenerator):
    def __init__(self, url, model):
        self.url, self.model = url, model

    async def open(self):
        self.client = await Client(self.url, model=self.model, retry=Retry(max_wait=0)).__aenter__()

    async def ask(self, prompt, adapter, on_text):
        options = {"lora": adapter, "max_tokens": self.cell.max_tokens, **SAMPLING}
        if not self.cell.streamed:
            on_text((await self.client.generate(prompt, **options)).text)
            return
        async for chunk in self.client.stream(prompt, **options):
            if chunk.text:
                on_text(chunk.text)

    async def close(self):
        await self.client.__aexit__(None, None, None)
