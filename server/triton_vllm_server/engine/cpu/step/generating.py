"""Ends a step of a model that generates: logits, the next tokens, and logprobs."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from vllm.v1.outputs import LogprobsLists, LogprobsTensors

from triton_vllm_server.engine.cpu.kernels.program import Program
from triton_vllm_server.engine.cpu.kernels.sampler import sample
from triton_vllm_server.engine.cpu.step.constraints import (
    Constraints,
    apply_grammar,
    has_constraints,
)
from triton_vllm_server.engine.cpu.step.plan import Plan
from triton_vllm_server.engine.cpu.step.requests import Request
from triton_vllm_server.engine.cpu.step.sharing import shared_rows
from triton_vllm_server.engine.scheduling.outputs import CheckedOutput


@dataclass
class _Extras:
    """The state of a request that wants more than a token. Most have none."""

    constraints: Constraints | None
    scores: list[Any] | None  # of its prompt's pieces, until they are sent


class _LogprobsByRow(dict[int, Any]):
    """For the scheduler. vLLM's own would give every request the widest one's columns."""

    def slice_request(self, row: int, count: int) -> Any:
        return LogprobsLists(*(each[:count] for each in self[row])) if row in self else None


class Generating:
    def __init__(self, plan: Plan, config: Any) -> None:
        self._plan, self._reasoning = plan, getattr(config, "reasoning_config", None)
        self._tokens = np.zeros(plan.head_rows, np.int32)
        sampling = sample(plan.logit_rows, self._tokens)
        self._sampler = Program(plan.weights.team, [sampling], plan.head_rows)

    def begin(self, request: Request) -> None:
        params = request.sampling
        constraints = Constraints(request, self._reasoning) if has_constraints(params) else None
        is_scored = params.prompt_logprobs is not None and request.length == request.prompt_length
        if constraints or is_scored or params.num_logprobs is not None:
            request.state = _Extras(constraints, [] if is_scored else None)

    def take(self, batch: list[Request], spans: Any) -> None:
        """Until the logits. The scheduler works out the grammars' masks only after this."""
        with shared_rows(batch, spans, self._plan.block_tokens):
            self._plan.body.run(spans)
        due, waiting, rows, lasts, row = [], [], list[int](), [], 0
        self._scores: dict[str, Any] = {}
        for request, count in zip(batch, spans[:, 2].tolist(), strict=True):
            if request.state and request.state.scores is not None:
                self._score(request, row, count)
            row += count
            if request.computed + count < request.length:
                waiting.append(request)
            else:
                due.append((request, slice(len(rows), len(rows) + len(request.drafts) + 1)))
                rows += range(row - len(request.drafts) - 1, row)
                lasts.append((request.address, request.length - 1, len(request.drafts) + 1))
        self._due, self._waiting, self._lasts, self._rows = due, waiting, np.array(lasts), len(rows)
        if due:
            self._project(rows, self._lasts)

    def sample(self, grammars: Any) -> Any:
        """A token depends only on its logits, its seed and its position. So a draft is accepted
        if it is the token that is sampled there, and drafts never change an answer."""
        due, logits = self._due, self._plan.logits
        ids = [each.id for each, _ in due] + [each.id for each in self._waiting]
        places = dict(zip(ids, range(len(ids)), strict=True))
        if grammars:
            bitmasks = iter(grammars.grammar_bitmask)
            for id in grammars.structured_output_request_ids:
                for row in logits[due[places[id]][1]]:
                    apply_grammar(row, next(bitmasks))
        raw = {}
        for place, (request, rows) in enumerate(due):
            if request.state:
                if request.sampling.num_logprobs is not None:
                    raw[place] = torch.from_numpy(logits[rows]).log_softmax(-1)
                if request.state.constraints:
                    request.state.constraints.apply(request, logits[rows])
        if due:
            self._sampler.run(self._lasts)
        tokens, logprobs = self._tokens[: self._rows].tolist(), _LogprobsByRow()
        sampled = [request.accept(tokens[rows]) for request, rows in due]
        for place, scores in raw.items():
            params, chosen = due[place][0].sampling, np.array(sampled[place])
            wanted = (params.num_logprobs, params.logprob_token_ids)
            logprobs[place] = [
                each.numpy() for each in _rank(scores[: len(chosen)], chosen, *wanted)
            ]
        sampled += [[] for _ in self._waiting]
        return CheckedOutput(ids, places, sampled, logprobs or None, self._scores)

    def _project(self, rows: Any, spans: Any) -> Any:
        plan = self._plan
        plan.picked[: len(rows)] = plan.hidden[rows]
        plan.head.run(spans)
        return plan.logits[: len(rows)]

    def _score(self, request: Request, row: int, count: int) -> None:
        """A request that lost its place reads its prompt again, and keeps its scores."""
        scores, wanted = request.state.scores, request.sampling.prompt_logprobs
        first = max(request.computed, sum(len(each[0]) for each in scores))
        end = min(request.computed + count, request.prompt_length - 1)
        row -= request.computed
        for start in range(first, end, self._plan.head_rows):
            stop = min(start + self._plan.head_rows, end)
            span = np.array([(request.address, start, stop - start)])
            logits = torch.from_numpy(self._project(range(row + start, row + stop), span))
            scores.append(
                _rank(logits.log_softmax(-1), request.tokens[start + 1 : stop + 1], wanted)
            )
        if request.computed + count >= request.prompt_length:
            nothing = [LogprobsTensors.empty_cpu(0, max(wanted, 0) + 1)[:3]]
            columns = zip(*(scores or nothing), strict=True)
            self._scores[request.id] = LogprobsTensors(*map(torch.cat, columns))
            request.state.scores = None


def _rank(logprobs: Any, chosen: Any, count: int, listed: Any = None) -> tuple[Any, Any, Any]:
    """For each row: the chosen token and its alternatives, their logprobs, and its rank."""
    if listed:
        others = torch.tensor([listed] * len(logprobs))
    else:
        others = logprobs.topk(logprobs.shape[1] if count < 0 else count).indices
    ids = torch.cat([torch.from_numpy(chosen)[:, None].long(), others], 1)
    values = logprobs.gather(1, ids)
    ranks = np.count_nonzero(logprobs.numpy() >= values[:, :1].numpy(), axis=1)
    return ids.int(), values, torch.from_numpy(ranks)
