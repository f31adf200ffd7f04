"""`--dry-run`: a few prompts as the model would see them, and the tokens of them all."""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack
from itertools import islice
from typing import Final

from msgspec import Struct

from triton_vllm_client import Client
from triton_vllm_client.batch.errors import JobError, RowError
from triton_vllm_client.batch.reading.spool import Spool
from triton_vllm_client.batch.rows import Row
from triton_vllm_client.batch.running.options import Connect
from triton_vllm_client.batch.running.requests import RequestBuilder
from triton_vllm_client.batch.running.stats import rows
from triton_vllm_client.batch.screens import one_line
from triton_vllm_protocol.errors import TritonVLLMError

_AT_A_TIME: Final = 128
_SHOWN_ROWS, _SHOWN_FAILURES = 3, 10


class DryRun(Struct):
    rows: int
    bad_rows: int = 0  # that would fail
    prompt_tokens: int = 0
    longest_prompt: int = 0


class DryRunner:
    def __init__(
        self, spool: Spool, requests: RequestBuilder, show: Callable[[str], object], shows_all: bool
    ) -> None:
        self.totals = DryRun(spool.rows)
        self._spool, self._requests, self._show, self._shows_all = spool, requests, show, shows_all
        self._client: Client | None = None
        self._context_length: int | None = None

    async def run(self, connect: Connect) -> None:
        async with AsyncExitStack() as stack:
            try:
                model = self._requests.settings.model
                client = await stack.enter_async_context(connect(model, lambda _: None))
                status = await self._requests.check_server(client, self._spool)
            except JobError as error:
                await self._go_through_rows()  # still worth seeing
                raise type(error)(f"no tokens were counted: {error}") from error
            self._client = client if self._requests.task.column == "prompt" else None
            self._context_length = status.context_length if status else None
            await self._go_through_rows()

    def summary(self) -> str:
        totals = self.totals
        counts = (
            f"; {totals.prompt_tokens:,} prompt tokens, at most {totals.longest_prompt:,} in one"
        )
        return f"{rows(totals.rows)}, {totals.bad_rows:,} would fail{counts * bool(self._client)}"

    async def _go_through_rows(self) -> None:
        numbered = enumerate(self._spool, self._requests.settings.offset)
        pending = (Row(number, record, number, 0, None) for number, record in numbered)
        room = {False: _SHOWN_ROWS, True: _SHOWN_FAILURES}
        while batch := list(islice(pending, _AT_A_TIME)):
            for fails, entry in await asyncio.gather(*map(self._entry, batch)):
                self.totals.bad_rows += fails
                room[fails] -= 1
                if room[fails] >= 0 or self._shows_all:
                    self._show(entry)

    async def _entry(self, row: Row) -> tuple[bool, str]:
        """Whether it would fail, and what there is to show of it."""
        heading = one_line(f"--- row {row.id}", 60) + f", {row.record.place}"
        try:
            request = self._requests.build(row)
            if not self._client:
                return False, f"{heading}\n{request.text}\n"
            tokenized = await self._client.tokenize(request.prompt)
        except (RowError, TritonVLLMError) as error:
            return True, f"{heading}: would fail: {one_line(str(error))}\n"
        count = len(tokenized.token_ids)
        self.totals.prompt_tokens += count
        self.totals.longest_prompt = max(self.totals.longest_prompt, count)
        heading += ": 1 token" if count == 1 else f": {count:,} tokens"
        heading += ", and pictures" if request.files else ""
        heading += ", and tools" if request.tools else ""
        needed = count + (self._requests.task.needs == "generate")
        is_cut = "truncate_prompt_tokens" in request.parameters
        if fails := bool(self._context_length and needed > self._context_length and not is_cut):
            heading += f"; would fail: the context holds {self._context_length:,}"
        return fails, f"{heading}\n{tokenized.text}\n"
