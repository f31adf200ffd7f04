"""What the engine had made for a request when it was aborted, which vLLM shows to nobody."""

from collections.abc import AsyncGenerator
from typing import Any


class AbortWitness:
    """Stands for the engine in one call of its `generate`, to keep that call's queue."""

    def __init__(self, llm: Any) -> None:
        self._llm = llm
        self._queue: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._llm, name)

    def generate(self, *args: Any, **options: Any) -> AsyncGenerator[Any, None]:
        outputs: AsyncGenerator[Any, None] = type(self._llm).generate(self, *args, **options)
        return outputs

    async def add_request(self, *args: Any, **options: Any) -> Any:
        self._queue = await self._llm.add_request(*args, **options)
        return self._queue

    def unread_tokens(self) -> int:
        choices = getattr(self._queue and self._queue.output, "outputs", ())
        return sum(len(choice.token_ids) for choice in choices)
