"""What the gateway knows of the server's models, by the names that callers use."""

import asyncio
import logging
import math
import time
from typing import Final

from triton_vllm_client import Client
from triton_vllm_gateway.names import Alias, Uploaded, with_uploads
from triton_vllm_gateway.settings import GatewaySettings
from triton_vllm_protocol.control import ModelStatus
from triton_vllm_protocol.errors import NotFoundError, Reason, TritonVLLMError, UnavailableError
from triton_vllm_protocol.model_names import Target, name_targets
from triton_vllm_protocol.sizes import MAX_JSON_ITEMS
from triton_vllm_protocol.values import brief, refusal, suggest

logger: Final = logging.getLogger(__name__)

_USUAL_MODEL: Final = "vllm_model"
_STALE_SECONDS: Final = 5
_FALLBACK_STALE_SECONDS: Final = 0.5
_ANSWER_SECONDS: Final = 10


async def _within(seconds: int, task: asyncio.Task[None]) -> None:
    """Counts ticks, not the clock: a gateway that was itself held up must not blame the server."""
    try:
        for _ in range(seconds):
            await asyncio.wait([task], timeout=1)
            if task.done():
                return task.result()
        raise TimeoutError
    finally:
        task.cancel()


class Catalog:
    """Asks the server when a name is new, and in the background when its knowledge is old."""

    def __init__(self, client: Client, settings: GatewaySettings) -> None:
        self.deployments: frozenset[str] | None = None  # None until the server has answered
        self.targets: dict[str, Target] = {}  # by the server's own names
        self.aliases: dict[str, Alias] = {}
        self.foreign: set[str] = set()  # not asked at each survey, which would open a connection
        self._stored: tuple[list[Alias], list[Uploaded]] = ([], [])
        self._client = client
        self._settings = settings
        self._survey: asyncio.Task[None] | None = None
        self._surveyed_at = -math.inf
        self._surveyed: list[ModelStatus] = []  # unlike `_models`, never half of a survey's
        self._fault: TritonVLLMError | None = None
        self._models: dict[str, ModelStatus] = {}
        self._missing: dict[str, str] = {}
        self.models: list[ModelStatus] = []  # the language models
        self._rename()

    @property
    def reach(self) -> frozenset[str]:
        """The deployments whose stored things are this gateway's, as far as is known now."""
        given = self._settings.deployment
        return frozenset({"", *([given] if given else self.deployments or ())})

    @property
    def listed(self) -> list[Target]:
        own = {name: target for name, target in self.targets.items() if target.listed}
        for name in self.aliases:
            if target := self.known(name):
                own[name] = Target(name, target.status, target.lora)
        return [*own.values()]

    @property
    def fingerprints(self) -> dict[str, str]:
        """Those that are known, by `Target.full_name`."""
        return {
            target.full_name: fingerprint
            for target in self.targets.values()
            if (fingerprint := target.status.fingerprint(target.lora))
        }

    @property
    def max_json_items(self) -> int:
        return max((status.max_json_items for status in self.models), default=MAX_JSON_ITEMS)

    def meanings(self, name: str) -> list[Target]:
        """All that may answer to a name, without asking the server. An alias outranks the rest."""
        if alias := self.aliases.get(name):
            return alias.meanings(self.targets)
        return [self.targets[name]] if name in self.targets else []

    def known(self, name: str) -> Target | None:
        """Its main meaning."""
        return next(iter(self.meanings(name)), None)

    def choose(self, name: str, fingerprint: str | None) -> list[Target]:
        """For a name that `resolve` has just given: what answers, and then its fallbacks."""
        alias = self.aliases.get(name)
        return alias.choose(self.targets, fingerprint) if alias else [self.targets[name]]

    def adopt(self, aliases: list[Alias], uploads: list[Uploaded]) -> None:
        """Those of the database, of every deployment."""
        if self._stored != (aliases, uploads):
            self._stored = (aliases, uploads)
            self._rename()

    def with_uploads(self, status: ModelStatus) -> ModelStatus:
        reach = self.reach
        return with_uploads(status, (each for each in self._stored[1] if each.deployment in reach))

    async def resolve(self, name: object, task: str = "generate") -> str:
        """A name that has a meaning. `task` picks the model for a request that names none."""
        if name is not None and type(name) is not str:
            raise refusal("model", "a string", name)
        age = time.monotonic() - self._surveyed_at
        if found := self._find(name, task):
            if age > _STALE_SECONDS:
                self._start_survey()
            return found
        self.foreign -= {name}  # it may have been reloaded as a language model
        fallback = self._settings.fallback_model
        if not fallback or self._fault or age > _FALLBACK_STALE_SECONDS:
            await asyncio.shield(self._start_survey())
        if found := self._find(name, task):
            return found
        self._raise_if_unsure()
        if fallback and (found := self._find(fallback, task)):
            return found
        raise self._unknown(name or self._settings.default_model)

    async def state(self) -> str:
        """That of the first model that takes no requests, or "unreachable", or else "serving"."""
        try:
            await self.refresh()
        except TritonVLLMError:
            return "unreachable"
        return next((status.state for status in self.models if not status.healthy), "serving")

    async def refresh(self) -> None:
        """Learn what the server has now, or raise why that is not known."""
        await asyncio.shield(self._start_survey())
        self._raise_if_unsure()

    async def freshen(self, stale_seconds: float = _STALE_SECONDS) -> None:
        """If its knowledge is old, ask the server, but wait for only a moment."""
        if time.monotonic() - self._surveyed_at > stale_seconds:
            await asyncio.wait([self._start_survey()], timeout=1)

    def _raise_if_unsure(self) -> None:
        if self._fault:
            raise self._fault.copy()

    def _find(self, name: str | None, task: str) -> str | None:
        if name := name or self._settings.default_model:
            return name if self.meanings(name) else None

        def unfitness(model: ModelStatus) -> tuple[bool, ...]:
            is_pipeline, is_usual = bool(model.pipeline_inputs), model.name == _USUAL_MODEL
            return task not in model.tasks, task != model.task, not is_usual, is_pipeline

        ranked = (model.name for model in sorted(self.models, key=unfitness))
        return next(filter(self.meanings, ranked), None)

    def _unknown(self, name: str | None) -> NotFoundError:
        if name and (alias := self.aliases.get(name)):
            targets = " or ".join(map(brief, alias.targets))
            return NotFoundError(f"{brief(name)} is an alias of {targets}, which is not served")
        meanings = [full for full in self.targets if full.endswith(f":{name}")]
        meanings += [status.name for status in self.models if status.source == name]
        if meanings:
            return NotFoundError(f"model {brief(name)} is ambiguous; use {' or '.join(meanings)}")
        hint = suggest(name, (target.name for target in self.listed)) or "; see /v1/models"
        return NotFoundError(f"there is no model or adapter {brief(name)}{hint}")

    def _start_survey(self) -> asyncio.Task[None]:
        if self._survey is None or self._survey.done():
            self._survey = asyncio.create_task(self._run_survey())
        return self._survey

    async def _run_survey(self) -> None:
        """What cannot be asked now keeps its names, so that its requests wait for the server."""
        try:
            await _within(_ANSWER_SECONDS, asyncio.create_task(self._learn()))
            self._fault = None
        except TimeoutError:
            self._fault = UnavailableError(f"Triton gave no answer in {_ANSWER_SECONDS} seconds")
        except NotFoundError as error:  # a Triton that starts or stops calls its own models unknown
            self._fault = UnavailableError(error.message)
        except TritonVLLMError as error:
            self._fault = error
        self._surveyed = [self._models[name] for name in sorted(self._models)]
        self._surveyed_at = time.monotonic()
        if self._models:
            self._note_deployments()
        self._rename()
        if not self._fault:
            self._warn_of_missing_targets()

    def _rename(self) -> None:
        statuses, reach = list(map(self.with_uploads, self._surveyed)), self.reach
        self.models = [status for status in statuses if status.task != "other"]
        self.targets = name_targets(statuses)
        flagged = (Alias(name, {model: 1}, []) for name, model in self._settings.aliases.items())
        stored = (each for each in self._stored[0] if each.deployment in reach)
        self.aliases = {alias.name: alias for alias in (*flagged, *stored)}

    def _note_deployments(self) -> None:
        """A replica that is away keeps its name among them, unless all of them are new."""
        found = frozenset(name for status in self._surveyed for name in status.deployments)
        known = self.deployments or frozenset()
        self.deployments = found | known if found & known or not found else found

    def _warn_of_missing_targets(self) -> None:
        settings = self._settings
        named = {f"--alias {alias}": name for alias, name in settings.aliases.items()}
        for flag, name in (
            ("--model", settings.default_model),
            ("--fallback-model", settings.fallback_model),
        ):
            named |= {flag: name} if name else {}
        missing = {flag: name for flag, name in named.items() if not self.meanings(name)}
        for flag, name in sorted(missing.items() - self._missing.items()):
            hint = suggest(name, self.targets)
            logger.warning("%s names %r, which the server does not have%s", flag, name, hint)
        self._missing = missing

    async def _learn(self) -> None:
        foreign, self.foreign = self.foreign, set()  # a Triton that is away may come back changed
        if names := set(await self._client.models()):
            self._models = {name: known for name, known in self._models.items() if name in names}
        self.foreign = foreign & names
        questions = map(self._ask, names - foreign)
        for error in filter(None, await asyncio.gather(*questions, return_exceptions=True)):
            raise error
        if not (names and any(status.task != "other" for status in self._models.values())):
            raise UnavailableError("Triton has no language model loaded")

    async def _ask(self, name: str) -> None:
        try:
            status = await self._client.status(name)
        except TritonVLLMError as error:
            if error.reason != Reason.NOT_A_LANGUAGE_MODEL:
                raise
            self._models.pop(name, None)
            return self.foreign.add(name)
        if status.task == "other":
            self.foreign.add(name)
        if status.removed:
            self._models.pop(name, None)
        elif status.name == name:  # an ensemble can pass on the status of its step
            self._models[name] = status
        return None
