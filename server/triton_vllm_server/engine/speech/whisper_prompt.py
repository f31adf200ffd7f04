"""Gives Whisper a request's `prompt` as the text that came before the recording.

vLLM 0.32 marks it with `<|prev|>`, which is no token of Whisper's, and the transcript is noise.
"""

from typing import Any, Final

_PREVIOUS_TEXT: Final = "<|startofprev|>"
_MOST_TOKENS: Final = 223  # with the mark, half of the decoder's context


def place_prompts(handler: Any) -> None:
    tokenizer = getattr(handler, "tokenizer", None)
    if tokenizer is None or (mark := tokenizer.get_added_vocab().get(_PREVIOUS_TEXT)) is None:
        return
    preprocess = handler._preprocess_speech_to_text

    async def preprocess_with_prompt(request: Any, **rest: Any) -> Any:
        prompt, request.prompt = request.prompt.strip(), ""
        windows, *more = await preprocess(request=request, **rest)
        if prompt:
            ids = tokenizer.encode(f" {prompt}", add_special_tokens=False)
            words = [each for each in ids if each < tokenizer.eos_token_id]  # the rest are marks
            for decoder in (window["decoder_prompt"] for window in windows):
                start = decoder["prompt_token_ids"]
                decoder["prompt_token_ids"] = [mark, *words[-_MOST_TOKENS:], *start]
        return windows, *more

    handler._preprocess_speech_to_text = preprocess_with_prompt
