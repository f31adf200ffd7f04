"""`--repl`: a chat in the terminal."""

import contextlib
import functools
import sys
from argparse import Namespace
from typing import Any, Final

from triton_vllm_client import Client, Message, Reason, Retry, TritonVLLMError
from triton_vllm_client._sync.loop import Waiter
from triton_vllm_client.batch.command.run import given_settings
from triton_vllm_client.batch.running.server import check_model, connect
from triton_vllm_client.batch.screens import printable, say, write
from triton_vllm_client.batch.settings import read_settings

_HELP: Final = """\
Ctrl-C stops an answer, /clear forgets the chat, and Ctrl-D or /bye leaves.
End a line with \\ to go on in the next."""


class _Chat:
    def __init__(self, client: Client, system: str | None, options: dict[str, Any]) -> None:
        self.turns: list[Message] = []
        self._client, self._options = client, options
        self._system = [{"role": "system", "content": system}] if system else []

    async def answer(self, question: str) -> None:
        """What has been shown of an answer stays in the history, also if it is stopped."""
        asked, pieces = {"role": "user", "content": question}, list[str]()
        try:
            ending = await self._within_context(asked, pieces)
        finally:
            if pieces:
                self.turns += [asked, {"role": "assistant", "content": "".join(pieces)}]
                write(sys.stdout, "\n")
        if ending == "length":
            say("(The answer reached --max-tokens or the end of the context.)")

    async def _within_context(self, asked: Message, pieces: list[str]) -> str | None:
        for left_out in range(0, len(self.turns) + 1, 2):
            messages = [*self._system, *self.turns[left_out:], asked]
            try:
                async with self._client.stream(messages, **self._options) as stream:
                    async for chunk in stream:
                        if left_out and not pieces:
                            del self.turns[:left_out]
                            say(f"(To fit the context, {left_out} old messages are left out.)")
                        pieces.append(chunk.text)
                        write(sys.stdout, printable(chunk.text))
                return stream.completion().finish_reason
            except TritonVLLMError as error:
                if error.reason != Reason.CONTEXT_LENGTH or left_out == len(self.turns):
                    raise
        return None


def chat(args: Namespace) -> bool:
    """Whether every question was answered."""
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (which gives `input` its editing keys and its history)
    settings = read_settings(given := given_settings(args), None)
    # A job's defaults are short and nearly greedy. A chat gets the model's own.
    sampling = {
        k: v for k, v in settings.sampling_parameters.items() if k in given["sampling_parameters"]
    }
    options = {"sampling": sampling, "lora": settings.adapters[0]}
    waiter, stack = Waiter(), contextlib.AsyncExitStack()
    try:
        opening = connect(args, Retry(max_wait=args.max_wait), settings.model, lambda _: None)
        client = waiter.run(lambda: stack.enter_async_context(opening))
        waiter.run(lambda: check_model(client, settings))
        return _converse(_Chat(client, settings.system, options), waiter)
    finally:
        waiter.run(stack.aclose)


def _converse(chat: _Chat, waiter: Waiter) -> bool:
    if is_typed := sys.stdin.isatty():
        say(_HELP)
    all_answered = True
    while True:
        try:
            if (question := _read_question(is_typed)) == "/bye":
                return all_answered
            if question == "/clear":
                chat.turns.clear()
            elif question:
                waiter.run(functools.partial(chat.answer, question))
        except KeyboardInterrupt:
            if not is_typed:
                raise
            say("")
        except EOFError:
            return all_answered
        except TritonVLLMError as error:
            all_answered = False
            say(f"llm-client: {error.message}")


def _read_question(is_typed: bool) -> str:
    text = input("> " * is_typed)
    while text.endswith("\\"):
        text = text[:-1] + "\n" + input(". " * is_typed)
    return text.strip()
