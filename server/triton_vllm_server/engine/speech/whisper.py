"""Whisper's marks: those that start its answer, and the timestamps within it."""

from collections.abc import Iterator, Sequence
from typing import Any, Final

from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_server.engine.checkpoint.generation_config import banning
from triton_vllm_server.engine.speech.timing import Heard

_PROMPT_TOKENS: Final = 223  # with its mark, half of the decoder's context
_TIMESTAMP_SECONDS: Final = 0.02


class Whisper:
    def __init__(self, tokenizer: Any, saved: dict[str, Any]) -> None:
        """`saved` is its generation_config.json."""
        self._tokenizer = tokenizer
        self._marks: dict[str, int] = tokenizer.get_added_vocab()
        self._untimed = self._marks["<|notimestamps|>"]
        self._is_multilingual = saved.get("is_multilingual", True)
        self.bias = banning([*(saved.get("suppress_tokens") or ()), self._untimed])
        # A trainer saves the language as its code, its mark or its English name.
        trained = str(saved.get("language") or "").strip("<|>").lower()
        self.language = TO_LANGUAGE_CODE.get(trained, trained) if self._is_multilingual else "en"

    def opening(self, language: str, task: str, prompt: str, *, timed: bool) -> list[int]:
        """vLLM's own marks a prompt with `<|prev|>`, which is no token of Whisper's."""
        tokens = []
        if prompt := prompt.strip():
            ids = self._tokenizer.encode(f" {prompt}", add_special_tokens=False)
            tokens = [self._marks["<|startofprev|>"], *self.text_tokens(ids)[-_PROMPT_TOKENS:]]
        tokens.append(self._marks["<|startoftranscript|>"])
        if self._is_multilingual:
            if f"<|{language}|>" not in self._marks:
                raise InvalidArgumentError(f"language {language!r} is none of this model's")
            tokens += [self._marks[f"<|{language}|>"], self._marks[f"<|{task}|>"]]
        elif language != "en":
            raise InvalidArgumentError(f"language is {language!r}, but this model knows only 'en'")
        return [*tokens, self._untimed + timed]  # the first timestamp follows that mark

    def text_tokens(self, tokens: Sequence[int]) -> list[int]:
        return [token for token in tokens if token < self._tokenizer.eos_token_id]

    def segments(self, tokens: Sequence[int], offset: float, end: float) -> Iterator[Heard]:
        """Those that a timestamp closes, of an answer to the sound from `offset` to `end`."""
        start, text = offset, list[int]()
        for token in tokens:
            if token < self._tokenizer.eos_token_id:
                text.append(token)
            elif token > self._untimed:
                time = min(offset + (token - self._untimed - 1) * _TIMESTAMP_SECONDS, end)
                if time < start or (text and time == start):
                    return
                if text:
                    yield Heard(start, time, self._tokenizer.decode(text))
                start, text = time, []

    def words(self, tokens: Sequence[int], *, has_spaces: bool) -> list[list[int]]:
        """The places of each word's tokens. Without spaces, a word is some whole characters."""
        words: list[list[int]] = []
        for place, token in enumerate(tokens):
            if token < self._tokenizer.eos_token_id:
                if not words or self._tokenizer.decode([token]).startswith(" "):
                    words.append([])
                elif not has_spaces:
                    so_far = self._tokenizer.decode([tokens[each] for each in words[-1]])
                    words += [] if so_far.endswith("\ufffd") else [[]]
                words[-1].append(place)
        return words
