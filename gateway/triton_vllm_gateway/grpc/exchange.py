"""One gRPC call: its requests in, and their responses out."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from triton_vllm_gateway.grpc.messages import Asker, read_arrays, read_inference, read_parameters
from triton_vllm_gateway.grpc.models import Models
from triton_vllm_gateway.grpc.relay import Relay, Runner, for_grpc
from triton_vllm_gateway.http.routing import Guards
from triton_vllm_gateway.keyed_request import SMALL_BYTES, KeyedRequest
from triton_vllm_gateway.keys.store import Key
from triton_vllm_protocol import tensors
from triton_vllm_protocol.control import GetStatus, Question
from triton_vllm_protocol.errors import InvalidArgumentError, PermissionDeniedError, TritonVLLMError
from triton_vllm_protocol.events import Event, Failed
from triton_vllm_protocol.sizes import check_size
from triton_vllm_protocol.wire.failures import wire_text
from triton_vllm_protocol.wire.intake import Intake
from triton_vllm_protocol.wire.jobs import Job, discard

_MAX_NAMES = 1024  # that one call may use, as any name is one with --fallback-model


class Exchange:
    def __init__(
        self,
        models: Models,
        guards: Guards,
        key: Key,
        headers: Mapping[str, str],
        peer: str,
        others: Collection["Exchange"],
    ) -> None:
        """`others` are all the open ones, since an abort may come by another call."""
        self._runner = Runner(models, guards, headers, peer)
        self.outbox = self._runner.outbox
        self._models, self._keys, self._key, self._headers = models, guards.keys, key, headers
        self._others = others
        self._intakes: dict[str, Intake] = {}
        self._as_they_are: dict[Job, str | None] = {}  # with their abort tokens
        self._questions: set[asyncio.Task[None]] = set()

    async def read(self, requests: AsyncIterator[Any]) -> None:
        try:
            async for request in requests:
                await self._take(request)
                del request
                await self.outbox.until_it_has_room()
        finally:
            self.outbox.end_when_idle()

    async def _take(self, request: Any) -> None:
        asker, name = Asker.of(request), request.model_name
        try:
            await self._refresh_key()
            target = await self._models.locate(self._key, name)
            inputs = {each.name for each in request.inputs}
            is_typed = target is not None and (
                not target.status.pipeline_inputs
                or not inputs.isdisjoint((tensors.CARRIER, tensors.CONTROL))
            )
            model = target.status.name if target else name
            if is_typed and asker.version:  # the SDK's own calls go to the newest
                is_typed = asker.version == max(await self._models.versions(model), key=int)
            if not is_typed:
                return self._send_as_it_is(asker, request, model, target and target.lora)
            accept = partial(self._intake(name).accept, partial(read_inference, request), asker)
        except Exception as error:
            return self.outbox.close(self.outbox.open(asker), wire_text(for_grpc(error)))
        return await asyncio.to_thread(accept) if request.ByteSize() > SMALL_BYTES else accept()

    async def _refresh_key(self) -> None:
        """One that no longer holds can still abort and follow its open requests, but start none."""
        with suppress(TritonVLLMError):
            self._key = await self._keys.identify(self._headers)

    def _intake(self, name: str) -> Intake:
        if name not in self._intakes:
            check_size(
                "the number of models on one stream",
                len(self._intakes) + 1,
                "the limit",
                _MAX_NAMES,
            )
            relay, ask = Relay(self._runner, name), partial(self._ask, name)
            loop = asyncio.get_running_loop()
            self._intakes[name] = Intake(relay, self.outbox, loop, ask, self._pass_on)
        return self._intakes[name]

    def _ask(self, name: str, question: Question, reply: Callable[[object], None]) -> None:
        async def answer() -> None:
            try:
                if not isinstance(question, GetStatus):
                    raise PermissionDeniedError("adapters are uploaded by the /admin routes")
                reply(await self._models.status(self._key, name))
            except Exception as error:
                reply(for_grpc(error))

        self._questions.add(task := asyncio.create_task(answer()))
        task.add_done_callback(self._questions.discard)

    def _pass_on(self, secret: str, ids: list[int]) -> None:
        """A session lies within one call, but an abort token need not."""
        for other in () if ids else self._others:
            if other._key.owner == self._key.owner:
                for intake in other._intakes.values():
                    intake.abort_here(secret, [])
                for job in [job for job, token in other._as_they_are.items() if token == secret]:
                    other._runner.abort(job)

    def _send_as_it_is(self, asker: Asker, request: Any, model: str, adapter: object) -> None:
        """To a pipeline, another backend's model, or an older version. It is never tried again."""
        if adapter is not None:
            raise InvalidArgumentError("an adapter's name takes no model_version")
        inputs, parameters = read_arrays(request), read_parameters(request)
        parameters.pop(tensors.CALLER, None)
        token = parameters.pop(tensors.ABORT_TOKEN, "")
        if (tensor := inputs.pop(tensors.ABORT_TOKEN, None)) is not None and tensor.size:
            token = bytes(tensor.flat[0]).decode(errors="replace")
        job = Job(self.outbox.open(asker._replace(model=model)), discard, asker.id)
        job.cache_scope, job.size = str(parameters.pop(tensors.CACHE_SCOPE, "")), request.ByteSize()

        async def run(keyed: KeyedRequest) -> None:
            if keyed.key.models and model not in keyed.key.models:
                await self._models.find(keyed, asker.model)
            keyed.content = request.SerializeToString()
            outputs = [each.name for each in request.outputs]
            call = self._models.call(
                keyed, inputs, parameters, outputs, model=model, version=asker.version
            )
            async with call as results:
                async for result in results:
                    self.outbox.send(job.id, result.get_response())

        def end(event: Event) -> None:
            del self._as_they_are[job]
            self.outbox.close(job.id, event.error if isinstance(event, Failed) else None)

        job.emit, self._as_they_are[job] = end, token or None
        self._runner.start(job, run)
        self.outbox.on_cancel(job.id, partial(self._runner.abort, job))
