"""Tries a grammar out in a process that can be killed, before the engine compiles it.

Its size says little about its cost: 8 kB of schema can take minutes and gigabytes, in a thread of
vLLM's core that nothing can stop.
"""

import contextlib
import hashlib
import multiprocessing
import os
import pickle
import re
import resource
import socket
import socketserver
import tempfile
import time
from collections import OrderedDict
from functools import cached_property
from typing import Any, Final

import psutil
import torch
from setproctitle import setproctitle  # type: ignore[import-not-found]
from vllm.sampling_params import SamplingParams
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.structured_output.backend_xgrammar import XgrammarBackend
from vllm.v1.structured_output.request import get_structured_output_key

from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_server.config.settings import Settings
from triton_vllm_server.engine.offload.work import in_thread
from triton_vllm_server.engine.patches.grammar_check import leave_grammars_to_us, validate_grammar

MAX_BYTES: Final = 1 << 30
MAX_STEP_SECONDS: Final = 0.25  # every other request in the batch waits for each step's mask
_PLAIN_BYTES: Final = 4096
_COUNTS: Final = re.compile(r"(min|max)[A-Z]|[mM]inimum|[mM]aximum|allOf|\{\s*\d|::=")
_KEPT_VERDICTS: Final = 4096
_PASSED: Final = "passed"


class Grammars:
    def __init__(self, config: Any, settings: Settings) -> None:
        """Before the engine starts its threads, since this forks."""
        self._config, self._settings = config, settings
        self._address = os.path.join(tempfile.gettempdir(), "grammars")
        self._verdicts = OrderedDict[bytes, str]()
        with _Trials(self._address, config, settings.max_grammar_seconds) as trials:
            self._process = multiprocessing.get_context("fork").Process(target=trials.run)
            self._process.start()
        leave_grammars_to_us()

    @property
    def is_alive(self) -> bool:
        return self._process.is_alive()

    async def check(self, params: Any, tokenizer: Any) -> None:
        await in_thread(self._check, params, tokenizer)

    def _check(self, params: Any, tokenizer: Any) -> None:
        kind, text = get_structured_output_key(params.structured_outputs)
        self._settings.check_size("the schema or grammar", len(text), "max_schema_bytes")
        if len(text) > _PLAIN_BYTES or _COUNTS.search(text):
            key = hashlib.sha256(f"{kind}{text}".encode(errors="replace")).digest()
            verdict = self._verdicts[key] = self._verdicts.pop(key, "") or self._try(params)
            if len(self._verdicts) > _KEPT_VERDICTS:
                self._verdicts.popitem(last=False)
            if verdict != _PASSED:
                raise InvalidArgumentError(f"the schema or grammar is too complex: {verdict}")
        validate_grammar(self._config, params, tokenizer)

    def _try(self, params: Any) -> str:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(self._address)
            connection.sendall(pickle.dumps(params.structured_outputs))
            verdict = connection.recv(1024).decode()
        seconds = self._settings.max_grammar_seconds
        return verdict or (
            f"compiling it takes over {seconds} s of a core (max_grammar_seconds) or "
            f"{MAX_BYTES >> 30} GiB; use fewer tools, optional properties or bounds"
        )


class _Trials(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    """Forks a child for each grammar. One that passes a limit dies without a word."""

    request_queue_size = socket.SOMAXCONN

    def __init__(self, address: str, config: Any, seconds: int) -> None:
        super().__init__(address, socketserver.BaseRequestHandler)
        self._config, self._seconds = config, seconds

    def run(self) -> None:
        setproctitle("triton-vllm: grammar trials")
        self.serve_forever(poll_interval=60)

    @cached_property
    def _backend(self) -> Any:
        model = self._config.model_config
        tokenizer = cached_tokenizer_from_config(model)
        return XgrammarBackend(self._config, tokenizer=tokenizer, vocab_size=model.get_vocab_size())

    def process_request(self, request: Any, client_address: Any) -> None:
        with contextlib.suppress(Exception):  # xgrammar cannot read this tokenizer
            self._backend  # noqa: B018 (once for all children)
        super().process_request(request, client_address)

    def finish_request(self, request: Any, client_address: Any) -> None:
        memory = psutil.Process().memory_info().data + MAX_BYTES
        limits = {
            resource.RLIMIT_CPU: self._seconds,
            resource.RLIMIT_DATA: memory,
            resource.RLIMIT_CORE: 0,
        }
        for kind, limit in limits.items():
            resource.setrlimit(kind, (limit, limit))
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # its death is nothing for the log
        os.environ["VLLM_REGEX_COMPILATION_TIMEOUT_S"] = "0"
        try:
            verdict = self._judge(pickle.load(request.makefile("rb")))
        except Exception as error:  # the engine meets any other again, and tells of it
            verdict = "" if isinstance(error, MemoryError) or "bad_alloc" in str(error) else _PASSED
        request.sendall(verdict.encode())

    def _judge(self, structured_outputs: Any) -> str:
        params, backend = SamplingParams(structured_outputs=structured_outputs), self._backend
        validate_grammar(self._config, params, backend.tokenizer)
        if params.structured_outputs._backend != "xgrammar":  # the others have limits of their own
            return _PASSED
        grammar = backend.compile_grammar(*get_structured_output_key(params.structured_outputs))
        mask = torch.zeros((1, -(-backend.vocab_size // 32)), dtype=torch.int32)
        began = time.process_time()
        grammar.fill_bitmask(mask, 0)
        if time.process_time() - began > MAX_STEP_SECONDS:
            return f"each token takes over {MAX_STEP_SECONDS} s; make it less ambiguous"
        return _PASSED
