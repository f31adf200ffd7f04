"""One attempt at one question, through the SDK."""

import time
from collections.abc import Callable
from typing import Final

from triton_vllm_client import Client, InvalidArgumentError, Stream
from triton_vllm_client.batch.outcome import Outcome
from triton_vllm_client.batch.rows import Question, Row

# Without `-s`, text still comes in a few large pieces. That costs next to nothing, and gives the
# first token's time and a live token rate.
_QUIET_INTERVAL: Final = 16


class Asker:
    def __init__(
        self,
        client: Client,
        *,
        embed: bool,
        piecemeal: bool,
        echo: Callable[[str, bool], None] | None,
    ) -> None:
        """`piecemeal` asks for large pieces. `echo` gets each, and whether it is the first."""
        self.open: dict[int, tuple[Row, Stream]] = {}  # oldest first
        self._client = client
        self._embed = embed
        self._pace = {"stream_interval": _QUIET_INTERVAL} if piecemeal else {}
        self._echo = echo

    async def ask(self, row: Row, question: Question) -> Outcome:
        outcome = Outcome(question.text, is_reply=not isinstance(question.prompt, str))
        started = time.perf_counter()
        if self._embed:
            await self._get_vector(row, question, outcome)
        else:
            await self._get_text(row, question, outcome, started)
        outcome.total_seconds = time.perf_counter() - started
        return outcome

    async def _get_vector(self, row: Row, question: Question, outcome: Outcome) -> None:
        embedding = await self._client.embed(
            question.text, lora=question.adapter, request_id=str(row.number), **question.sampling
        )
        outcome.embedding = embedding.vector
        outcome.prompt_tokens = embedding.prompt_tokens

    async def _get_text(
        self, row: Row, question: Question, outcome: Outcome, started: float
    ) -> None:
        pace = {} if question.sampling.get("use_beam_search") else self._pace  # beams come whole
        stream = self._client.stream(
            question.prompt,
            lora=question.adapter,
            images=question.images,
            request_id=str(row.number),
            sampling=pace | question.sampling,
        )
        echo = self._echo
        self.open[row.position] = row, stream
        try:
            async with stream:
                async for chunk in stream:  # runs for every token of the job: keep it bare
                    if echo:
                        echo(chunk.text, outcome.first_token_seconds is None)
                    if outcome.first_token_seconds is None:
                        outcome.first_token_seconds = time.perf_counter() - started
        except InvalidArgumentError as error:
            if question.images:
                hint = "a picture needs --chat and a vision model; --image-column '' sends none"
                raise InvalidArgumentError(f"{error.message} ({hint})") from error
            raise
        finally:
            del self.open[row.position]
        completion = stream.completion()
        outcome.choices = completion.choices
        outcome.prompt_logprobs = completion.prompt_logprobs
        outcome.prompt_tokens = completion.usage.prompt_tokens
        outcome.completion_tokens = completion.usage.completion_tokens
