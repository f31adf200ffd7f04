"""`--dry-run`: each prompt as the model would see it, and its length in tokens."""

import asyncio
import sys
from contextlib import AsyncExitStack
from dataclasses import dataclass
from itertools import islice
from typing import Final

from triton_vllm_client import Client, TritonVLLMError
from triton_vllm_client.batch.errors import JobError, RowError
from triton_vllm_client.batch.reading.spool import Spool
from triton_vllm_client.batch.rows import Row
from triton_vllm_client.batch.running.options import Connect
from triton_vllm_client.batch.running.requests import RequestBuilder
from triton_vllm_client.batch.running.stats import rows
from triton_vllm_client.batch.screens import one_line, printable, say, write

_AT_A_TIME: Final = 128


@dataclass
class DryRun:
    spool: Spool
    requests: RequestBuilder
    bad_rows: int = 0
    _client: Client | None = None
    _context_length: int | None = None
    _tokens: int = 0
    _longest: int = 0

    async def run(self, connect: Connect) -> None:
        async with AsyncExitStack() as stack:
            try:
                model = self.requests.settings.model
                client = await stack.enter_async_context(connect(model, lambda _: None))
                status = await self.requests.check_server(client, self.spool)
            except JobError as error:
                await self._show_rows()  # still worth seeing
                raise type(error)(f"no tokens were counted: {error}") from error
            self._client = client if self.requests.task.column == "prompt" else None
            self._context_length = status.context_length if status else None
            await self._show_rows()
        counts = f"; {self._tokens:,} prompt tokens, at most {self._longest:,} in one"
        say(f"{rows(self.spool.rows)}, {self.bad_rows:,} would fail{counts * bool(self._client)}")

    async def _show_rows(self) -> None:
        numbered = enumerate(self.spool, self.requests.settings.offset)
        pending = (Row(number, record, number, 0, None) for number, record in numbered)
        while batch := list(islice(pending, _AT_A_TIME)):
            entries = await asyncio.gather(*map(self._entry, batch))
            if not write(sys.stdout, printable("".join(entries))):
                raise BrokenPipeError

    async def _entry(self, row: Row) -> str:
        heading = one_line(f"--- row {row.id}", 60) + f", {row.record.place}"
        try:
            request = self.requests.build(row)
            if not self._client:
                return f"{heading}\n{request.text}\n"
            tokenized = await self._client.tokenize(request.prompt)
        except (RowError, TritonVLLMError) as error:
            self.bad_rows += 1
            return f"{heading}: would fail: {one_line(str(error))}\n"
        count = len(tokenized.token_ids)
        self._tokens += count
        self._longest = max(self._longest, count)
        heading += ": 1 token" if count == 1 else f": {count:,} tokens"
        heading += ", and pictures" if request.files else ""
        heading += ", and tools" if request.tools else ""
        needed = count if self.requests.task.call else count + 1
        cut = "truncate_prompt_tokens" in request.parameters
        if self._context_length and needed > self._context_length and not cut:
            self.bad_rows += 1
            heading += f"; would fail: the context holds {self._context_length:,}"
        return f"{heading}\n{tokenized.text}\n"
