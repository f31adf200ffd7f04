"""Transcribes a recording a few windows at a time, so that its length costs no memory."""

import asyncio
import zlib
from collections.abc import AsyncGenerator, Callable
from contextlib import ExitStack, aclosing
from dataclasses import dataclass, field
from typing import Any, Final, TypeVar

from vllm.config.speech_to_text import SpeechToTextParams
from vllm.model_executor.model_loader import get_model_cls
from vllm.renderers.inputs.preprocess import parse_model_prompt
from vllm.sampling_params import SamplingParams

from triton_vllm_protocol.budget import Budget, Claim
from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.events import Delta, TimedSegment, Transcribed
from triton_vllm_protocol.requests import Transcribe
from triton_vllm_protocol.sampling import MODEL_DEFAULTS
from triton_vllm_protocol.wire.jobs import Job
from triton_vllm_server.config.settings import Settings
from triton_vllm_server.engine.checkpoint.generation_config import read_generation_config
from triton_vllm_server.engine.core import Core
from triton_vllm_server.engine.generation.choice import complete
from triton_vllm_server.engine.offload.work import in_thread
from triton_vllm_server.engine.speech import timing
from triton_vllm_server.engine.speech.audio import decode_audio, measure_audio
from triton_vllm_server.engine.speech.timing import Span
from triton_vllm_server.engine.speech.whisper import Whisper
from triton_vllm_server.engine.speech.windows import FRAME_SECONDS, Window, speech_windows

_WINDOWS: Final = 192  # of all requests together; each takes some 3 MB with its features
_WINDOWS_A_REQUEST: Final = 32
_TIMED_PASSES: Final = 6
_SAMPLING: Final = MODEL_DEFAULTS | {"seed", "max_tokens"}
_TOKENS: Final = "prompt_token_ids"


@dataclass
class Transcription:
    """What one request asks, and what is found out on the way."""

    job: Job
    request: Transcribe
    lora: Any
    language: str | None
    to_language: str | None
    seconds: float = 0.0
    segments: list[TimedSegment] = field(default_factory=list)

    @property
    def task(self) -> str:
        return "translate" if self.request.translate else "transcribe"


class Transcriber:
    def __init__(self, llm: Any, core: Core, limits: Settings) -> None:
        self._llm, self._core, self._limits = llm, core, limits
        model = llm.model_config
        self._model: Any = get_model_cls(model)
        self._config = self._model.get_speech_to_text_config(model, "transcribe")
        self._rate = int(self._config.sample_rate)
        self._defaults = model.get_diff_sampling_param() | {"temperature": 0}
        self._budget = Budget(_WINDOWS)
        self._whisper = None
        if model.hf_config.model_type == "whisper":
            self._whisper = Whisper(llm.renderer.get_tokenizer(), read_generation_config(model))

    async def transcribe(self, job: Job, request: Transcribe, lora: Any) -> None:
        """The text has one blank between words, and none at either end."""
        asked = Transcription(job, request, lora, request.language, request.to_language)
        said, owes_blank = list[str](), False
        async with aclosing(self._pieces(asked)) as pieces:
            async for piece in pieces:
                if words := " ".join(piece.split()):
                    said.append(" " * bool(said and (owes_blank or piece[0].isspace())) + words)
                    if request.stream:
                        job.emit(Delta(job.id, 0, said[-1], []))
                owes_blank = piece[-1].isspace() if piece else owes_blank
        job.emit(Transcribed(job.id, "".join(said), asked.language, asked.seconds, asked.segments))

    async def _pieces(self, asked: Transcription) -> AsyncGenerator[str, None]:
        """Yields its text in pieces, and fills in the rest."""
        if asked.request.timestamps and not self._whisper:
            raise InvalidArgumentError("this model gives no timestamps; ask for json or text")
        trained = self._whisper and self._whisper.language
        asked.language = self._model.validate_language(asked.language or trained or None)
        asked.to_language = asked.to_language and self._model.validate_language(asked.to_language)
        asked.seconds = await in_thread(measure_audio, asked.request.audio, self._limits)
        begun = asyncio.Queue[asyncio.Queue[str | None] | None](_WINDOWS_A_REQUEST)
        working = asyncio.create_task(self._hear_all(asked, begun))
        try:
            while window := await _next(begun, working):
                while (piece := await _next(window, working)) is not None:
                    yield piece
                yield " " if self._has_spaces(asked) else ""
            await working
        finally:
            working.cancel()
            await asyncio.wait([working])
        asked.segments.sort(key=lambda segment: segment.start)
        for number, segment in enumerate(asked.segments):
            segment.id = number

    async def _hear_all(
        self, asked: Transcription, begun: asyncio.Queue[asyncio.Queue[str | None] | None]
    ) -> None:
        longest = self._config.max_audio_clip_s if self._config.allow_audio_chunking else None
        pieces = decode_audio(asked.request.audio, self._rate)
        windows = speech_windows(pieces, self._rate, longest or asked.seconds + 1)
        try:
            with ExitStack() as claims:
                async with asyncio.TaskGroup() as group:
                    while True:
                        claim = claims.enter_context(self._budget.claim(asked.job.caller, 1))
                        await asyncio.wrap_future(claim.granted)
                        if (window := await in_thread(next, windows, None)) is None:
                            break
                        asked.language = asked.language or await self._detect(asked, window)
                        await begun.put(text := asyncio.Queue[str | None]())
                        group.create_task(self._hear(asked, window, text.put_nowait, claim))
                    claim.release()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        await begun.put(None)

    async def _detect(self, asked: Transcription, window: Window) -> str | None:
        if not getattr(self._model, "supports_explicit_language_detection", False):
            return None
        tokenizer = self._llm.renderer.get_tokenizer()
        prompt = self._model.get_language_detection_prompt(window.samples, self._config)
        languages = self._model.get_language_token_ids(tokenizer)
        fields = {"max_tokens": 1, "temperature": 0, "allowed_token_ids": languages}
        tokens, _ = await self._generate(asked, prompt, fields)
        return str(self._model.parse_language_detection_output(tokens, tokenizer))

    async def _hear(
        self, asked: Transcription, window: Window, say: Callable[[str | None], None], claim: Claim
    ) -> None:
        fields = {"max_tokens": None} | self._defaults
        given = asked.request.sampling.items()
        fields |= {name: value for name, value in given if name in _SAMPLING and value is not None}
        prompt = self._prompt(asked, window.samples, timed=False)
        if self._whisper:
            fields["logit_bias"] = self._whisper.bias
            fields |= {"logprobs": 0} if asked.request.timestamps else {}
            tokens, logprobs = await self._generate(asked, prompt, fields, say)
            if asked.request.timestamps:
                asked.segments += await self._segments(asked, window, tokens, logprobs)
        else:  # some write their language or speakers around the words
            raw: list[str] = []
            await self._generate(asked, prompt, fields, raw.append)
            say(self._model.post_process_output("".join(raw)))
        say(None)
        claim.release()

    async def _segments(
        self, asked: Transcription, window: Window, tokens: list[int], logprobs: list[float]
    ) -> list[TimedSegment]:
        assert self._whisper
        decode = self._llm.renderer.get_tokenizer().decode
        places = self._whisper.words(tokens, has_spaces=self._has_spaces(asked))
        words = [decode([tokens[place] for place in word]) for word in places]
        segments = []
        for start, end, part in await self._spans(asked, window, words):
            own = [place for word in places[part] for place in word]
            if (text := "".join(words[part])).strip():
                segments.append(
                    TimedSegment(
                        id=0,
                        seek=int(window.start),
                        start=round(window.start + start, 3),
                        end=round(window.start + min(end, window.seconds), 3),
                        text=text,
                        tokens=[tokens[place] for place in own],
                        temperature=asked.request.sampling.get("temperature", 0.0),
                        avg_logprob=sum(logprobs[place] for place in own) / len(own),
                        compression_ratio=len(text.encode()) / len(zlib.compress(text.encode())),
                    )
                )
        return segments

    async def _spans(self, asked: Transcription, window: Window, words: list[str]) -> list[Span]:
        """As Whisper's own decoder does, listen again from the last timestamp that it gave."""
        assert self._whisper
        spans, sounding = list[Span](), window.sounding().tolist()
        placed, offset = 0, 0.0
        for _ in range(_TIMED_PASSES):
            if placed == len(words) or not (sounding := [at for at in sounding if at >= offset]):
                break
            offset = max(offset, sounding[0] - FRAME_SECONDS)
            prompt = self._prompt(asked, window.samples[int(offset * window.rate) :], timed=True)
            fields = {"temperature": 0, "max_tokens": None, "logit_bias": self._whisper.bias}
            tokens, _ = await self._generate(asked, prompt, fields)
            heard = list(self._whisper.segments(tokens, offset, window.seconds))
            if not (found := list(timing.match(words, placed, heard))):
                break
            spans += found
            placed, offset = found[-1].words.stop, found[-1].end
        if sounding := [at for at in sounding if at >= offset]:
            return spans + list(timing.spread(words, placed, sounding))
        last = spans.pop() if spans else Span(0.0, window.seconds, slice(0, 0))
        return [*spans, last._replace(words=slice(last.words.start, len(words)))]

    def _prompt(self, asked: Transcription, samples: Any, *, timed: bool) -> Any:
        params = SpeechToTextParams(
            audio=samples,
            stt_config=self._config,
            model_config=self._llm.model_config,
            language=asked.language,
            task_type=asked.task,
            request_prompt=asked.request.prompt,
            to_language=asked.to_language,
            hotwords=asked.request.hotwords,
        )
        prompt = self._model.get_generation_prompt(params)
        if self._whisper and asked.language:
            opening = self._whisper.opening(
                asked.language, asked.task, asked.request.prompt, timed=timed
            )
            prompt["decoder_prompt"] = {_TOKENS: opening}
        return prompt

    async def _generate(
        self,
        asked: Transcription,
        prompt: Any,
        fields: dict[str, Any],
        say: Callable[[str], object] | None = None,
    ) -> tuple[list[int], list[float]]:
        llm, params = self._llm, SamplingParams(**fields, skip_clone=True)
        parsed = parse_model_prompt(llm.model_config, prompt)
        (rendered,) = await llm.renderer.render_cmpl_async([parsed])
        if self._whisper and (opening := prompt["decoder_prompt"].get(_TOKENS)):
            rendered["decoder_prompt"][_TOKENS] = opening  # vLLM adds a start mark before a prompt
        request = self._core.request(asked.job, rendered, params, asked.lora)
        on_text = say if asked.request.stream else None
        whole = await complete(self._core, asked.job, request, llm.renderer.tokenizer, on_text)
        if say and not on_text:
            say(whole.text)
        chosen = zip(whole.token_ids, whole.logprobs or (), strict=False)
        return whole.token_ids, [position[token].logprob for token, position in chosen]

    def _has_spaces(self, asked: Transcription) -> bool:
        written = asked.to_language or ("en" if asked.task == "translate" else asked.language)
        return written not in self._model.no_space_languages


_T = TypeVar("_T")


async def _next(queue: asyncio.Queue[_T], working: asyncio.Task[None]) -> _T:
    """Raises what the task that fills the queue has failed with."""
    if not queue.empty():
        return queue.get_nowait()
    getting = asyncio.ensure_future(queue.get())
    try:
        await asyncio.wait([getting, working], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()
        return await getting
    finally:
        getting.cancel()
