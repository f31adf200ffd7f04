"""Counts what each key uses. Counting is in memory, and the database hears of it afterwards."""

import asyncio
import secrets
from dataclasses import dataclass
from datetime import date, timedelta

from triton_vllm_gateway.keys import store, usage
from triton_vllm_gateway.keys.demand import Demand
from triton_vllm_gateway.keys.limits import RateLimits
from triton_vllm_gateway.keys.store import Key
from triton_vllm_gateway.metrics import GatewayMetrics
from triton_vllm_gateway.store.database import Database
from triton_vllm_gateway.store.deployment import Deployment


class Accounts:
    def __init__(self, database: Database, deployment: Deployment, metrics: GatewayMetrics) -> None:
        self._deployment = deployment
        self.limits = RateLimits()
        self._database = database
        self._metrics = metrics
        self._gateway = secrets.token_hex(8)
        self._totals: dict[tuple[date, str, str], list[int]] = {}
        self._unsaved: set[tuple[date, str, str]] = set()
        self._saving = asyncio.Lock()

    def add(self, key: Key, model: str, requests: int, prompt: int, completion: int) -> None:
        self._unsaved.add(row := (usage.today(), key.name, model))
        totals = self._totals.setdefault(row, [0, 0, 0])
        totals[0] += requests
        totals[1] += prompt
        totals[2] += completion
        if prompt or completion:
            self._metrics.count_tokens(model, prompt, completion)

    @property
    def unsaved_rows(self) -> int:
        return len(self._unsaved)

    async def save(self) -> None:
        """Raises `DatabaseAwayError`, and then keeps the usage for the next time."""
        async with self._saving:
            if rows := {row: self._totals[row].copy() for row in self._unsaved}:
                await self._database.write(usage.save, self._gateway, self._deployment.name, rows)
                self._unsaved -= {row for row in rows if rows[row] == self._totals[row]}
                long_ago = usage.today() - timedelta(days=2)
                for row in [row for row in self._totals if row[0] < long_ago]:
                    del self._totals[row]
            if spendings := self.limits.take_untold():
                await self._database.write(store.spend, spendings)


@dataclass(slots=True)
class UsageMeter:
    """What one request uses of one model."""

    accounts: Accounts
    key: Key
    model: str
    in_batch: bool
    demand: Demand
    prompt_tokens: int = 0
    completion_tokens: int = 0

    def add_tokens(self, prompt: int, completion: int) -> None:
        self.prompt_tokens += prompt
        self.completion_tokens += completion
        self.accounts.add(self.key, self.model, 0, prompt, completion)
        self.accounts.limits.use(self.key, prompt + completion, self.in_batch)

    def close(self, *, failed: bool) -> None:
        """A request that was refused is not counted."""
        self.accounts.limits.release(self.key, self.demand, self.in_batch)
        if not failed or self.prompt_tokens:
            self.accounts.add(self.key, self.model, 1, 0, 0)
