"""The closed loop that every contender runs. It also runs in the server's runtime."""

import asyncio
import itertools
import random
import time
from dataclasses import dataclass

SAMPLING = {"temperature": 0.0, "ignore_eos": True}
AT_RANDOM = {"temperature": 0.8, "top_p": 0.95}
_WORDS_OF_ONE_TOKEN = ("the", "river", "ran", "past", "old", "houses", "and", "a", "green", "field")


@dataclass(frozen=True)
class Cell:
    """A workload: `streams` callers share `requests` requests, each for exactly `max_tokens`."""

    streams: int
    streamed: bool
    requests: int
    max_tokens: int
    adapters: tuple[str, ...] = ()  # requests take these in turn
    route: str = "completions"  # of `clients.http.ROUTES`
    prompt_words: int = 0  # if so many, it is the reading of the prompts that counts
    context_words: int = 0  # before each prompt. They are always the same, and so cached
    sampled: bool = False  # `AT_RANDOM`, and not greedy
    round: int = 0  # long prompts change with it, or a prefix cache would answer

    @property
    def tokens(self):
        return self.requests * (self.prompt_words or self.max_tokens)

    def prompt(self, index):
        draw = random.Random(f"{self.round} {index}")
        words = draw.choices(_WORDS_OF_ONE_TOKEN, k=self.prompt_words or self.context_words)
        return " ".join(words if self.prompt_words else [*words, f"Story number {index}:"])

    def adapter(self, index):
        return self.adapters[index % len(self.adapters)] if self.adapters else None


class LoadGenerator:
    """Subclasses give `ask`. Whatever `prepare` and `finish` do is outside the measured time."""

    async def open(self):
        pass

    async def prepare(self, cell):
        pass

    async def ask(self, prompt, adapter, on_text):
        """Make one request of `self.cell`, and call `on_text` with each piece that has text."""
        raise NotImplementedError

    async def finish(self):
        pass

    async def close(self):
        pass

    async def run(self, cell):
        self.cell = cell
        await self.prepare(cell)
        indexes = iter(range(cell.requests))
        answers = [None] * cell.requests

        async def call_in_turn():
            for index in indexes:
                answers[index] = await self._timed(cell.prompt(index), cell.adapter(index))

        began = time.perf_counter()
        await asyncio.gather(*(call_in_turn() for _ in range(cell.streams)))
        seconds = time.perf_counter() - began
        await self.finish()
        return _summary(seconds, list(map(self._text_and_times, answers)))

    async def _timed(self, prompt, adapter):
        pieces, times = [], [time.perf_counter()]

        def on_text(text):
            pieces.append(text)
            times.append(time.perf_counter())

        await self.ask(prompt, adapter, on_text)
        return pieces, times

    def _text_and_times(self, answer):
        """The times are of its start and of each piece. By now the clock has stopped."""
        pieces, times = answer
        return "".join(pieces), times


def _summary(seconds, answers):
    firsts = [times[1] - times[0] for _, times in answers if len(times) > 1]
    gaps = [b - a for _, times in answers for a, b in itertools.pairwise(times[1:])]
    return {
        "seconds": seconds,
        "texts": [text for text, _ in answers],
        "pieces_a_request": sum(len(times) - 1 for _, times in answers) / len(answers),
        "first_token_ms": _median_and_p99(firsts),
        "between_pieces_ms": _median_and_p99(gaps),
    }


def _median_and_p99(seconds):
    ordered = sorted(seconds)
    return [1000 * ordered[int(share * len(ordered))] for share in (0.5, 0.99)] if ordered else None
