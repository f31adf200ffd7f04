"""Turns vLLM's arrays of logprobs into ours, a few at a time, so that nobody is held up."""

import asyncio
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, Final

from msgspec.structs import replace
from vllm.tokenizers.detokenizer_utils import convert_ids_list_to_tokens

from triton_vllm_protocol.events import Delta, Logprob, Output, Scores, Started, TokenLogprobs

_LOWEST: Final = -9999.0  # for minus infinity, which JSON lacks; OpenAI's API does the same
_BROKEN: Final = "\N{REPLACEMENT CHARACTER}"
_LONGEST_CHARACTER: Final = 4  # tokens
# Other callers' events share the way out, and must find gaps in a large reply.
_AT_ONCE: Final = 512
_PAUSE_SECONDS: Final = 0.001


class LogprobReader:
    """For the events of one request, in their order."""

    def __init__(self, tokenizer: Any, params: Any) -> None:
        self._tokenizer, self._params = tokenizer, params
        self._latest = defaultdict[object, list[int]](list)  # each choice's or prompt's last tokens
        self._events = asyncio.Queue[Output | None]()
        self.put = self._events.put_nowait

    async def pass_on(
        self, work: Coroutine[Any, Any, None], emit: Callable[[Output], None]
    ) -> None:
        """Emit what `work` puts here."""
        working, count = asyncio.create_task(work), 0
        working.add_done_callback(lambda _: self.put(None))
        try:
            while (event := await self._events.get()) is not None:
                for part, size in self._parts(event):
                    emit(part)
                    if (count := count + size) >= _AT_ONCE:
                        count = 0
                        await asyncio.sleep(_PAUSE_SECONDS)
        finally:
            working.cancel()
            await asyncio.wait([working])
        working.result()

    def read(self, key: object, rows: Any, alternatives: int) -> list[Any]:
        """A row has token ids and their logprobs, the chosen one first, and that one's rank."""
        positions, latest = list[TokenLogprobs](), self._latest[key]
        width = None if alternatives < 0 else alternatives + 1
        for token_ids, logprobs, rank in rows:
            tokens = token_ids[:width].tolist()
            ranks = itertools.chain([int(rank)], itertools.count(1))
            position = {}
            for token, logprob, place in zip(tokens, logprobs.tolist(), ranks, strict=False):
                position[token] = Logprob(max(logprob, _LOWEST), place, self._text(token, latest))
            positions.append(position)
            latest[:] = [*latest, tokens[0]][-_LONGEST_CHARACTER:]
        return positions

    def _parts(self, event: Output) -> Iterator[tuple[Output, int]]:
        if isinstance(event, Started) and self._params.prompt_logprobs is not None:
            yield Scores(event.id, event.index, 0, [None]), 0  # the first token has none
        if isinstance(event, Started) and event.prompt_logprobs is not None:
            tensors: Any = event.prompt_logprobs
            arrays, event.prompt_logprobs = [each.numpy() for each in tensors[:3]], None
            step = -(-_AT_ONCE // arrays[0].shape[1])
            for at in range(0, len(arrays[0]), step):
                rows = zip(*(each[at : at + step] for each in arrays), strict=True)
                scores = self.read(("prompt", event.index), rows, self._params.prompt_logprobs)
                yield Scores(event.id, event.index, at + 1, scores), _AT_ONCE
            yield event, 0
        elif isinstance(event, Delta) and event.logprobs:
            all_rows: Any = event.logprobs
            step = -(-_AT_ONCE // len(all_rows[0][0]))
            for at in range(0, len(all_rows), step):
                some = all_rows[at : at + step]
                logprobs = self.read(event.index, some, self._params.num_logprobs)
                rest = event if at + step >= len(all_rows) else Delta(event.id, event.index, "", [])
                part = replace(rest, token_ids=event.token_ids[at : at + step], logprobs=logprobs)
                yield part, sum(map(len, logprobs))
        else:
            yield event, 0

    def _text(self, token: int, latest: list[int]) -> str | None:
        """A character that spans several tokens is the text of the last of them."""
        if (tokenizer := self._tokenizer) is None:
            return None
        if not (alone := _text_of(tokenizer, token)).endswith(_BROKEN):
            return alone
        for start in reversed(range(len(latest))):
            if not _text_of(tokenizer, latest[start]).endswith(_BROKEN):
                break
            if not (whole := _joined(tokenizer, *latest[start:], token)).endswith(_BROKEN):
                return whole
        return ""


@functools.cache  # at most a vocabulary
def _text_of(tokenizer: Any, token: int) -> str:
    return str(convert_ids_list_to_tokens(tokenizer, [token])[0])


@functools.lru_cache(1 << 16)
def _joined(tokenizer: Any, *tokens: int) -> str:
    return str(tokenizer.decode(list(tokens)))
