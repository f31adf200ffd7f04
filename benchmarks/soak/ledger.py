"""What each request should answer, and the judgement of how it ended."""

import collections
import contextlib
import math
import time
from dataclasses import dataclass, field

from benchmarks.common import say
from triton_vllm_protocol.errors import parse_error

MAX_TOKENS = 48
ADAPTERS = ("gamma", "delta")
ANSWERED, LEFT = "answered", "left early"
UNAVAILABLE = "UNAVAILABLE"

_PROMPTS = 40
_LEAST_MARGIN = 1e-3
_SHOWN = 20


def code_of(error):
    """A request that meets a dying stub gets Triton's own words, which have no code."""
    return UNAVAILABLE if "Stub process" in error else parse_error(error).code


@dataclass(frozen=True)
class Case:
    prompt: str | list  # a text, or chat messages
    adapter: str | None
    text: str

    @property
    def sampling(self):
        lora = {"lora_name": self.adapter} if self.adapter else {}
        return {"temperature": 0, "max_tokens": MAX_TOKENS, **lora}


def make_cases(reference, as_chats=False):
    """Transformers' answers: all different, and none with a tie that rounding could turn."""
    by_text = {}
    for index in range(_PROMPTS):
        for adapter in (None, *ADAPTERS):
            prompt = f"Soak test, case {index}:"
            prompt = [{"role": "user", "content": prompt}] if as_chats else prompt
            answer = reference.greedy(prompt, MAX_TOKENS, model="tiny", lora=adapter)
            if answer.margin > _LEAST_MARGIN:
                by_text[answer.text] = Case(prompt, adapter, answer.text)
    return list(by_text.values())


@dataclass(eq=False)
class Entry:
    """One request. Its sender adds all the text and every ending that arrive for it."""

    kind: str
    case: Case
    allowed: tuple[str, ...]
    began: float
    endings: list[str]
    text: str = ""
    detail: str = ""
    ids: set[str] = field(default_factory=set)
    outlives_kills: bool = False  # then no outage excuses it


class Ledger:
    def __init__(self):
        self.sent = collections.Counter()
        self.ended = collections.defaultdict(collections.Counter)
        self.violations = collections.Counter()
        self.caught_midway = collections.Counter()  # streams that had to outlive a kill
        self._open = set()
        self._served_since = 0.0

    def begin_outage(self):
        midway = (each for each in self._open if each.text and not each.endings)
        self.caught_midway.update(each.kind for each in midway if each.outlives_kills)
        self._served_since = math.inf

    def end_outage(self, grace):
        self._served_since = time.monotonic() + grace

    @property
    def is_outage(self):
        return self._served_since == math.inf

    @contextlib.contextmanager
    def request(self, kind, case, *allowed):
        """Judges the entry when the block ends, however it ends."""
        entry = Entry(kind, case, allowed or (ANSWERED,), time.monotonic(), [])
        self.sent[kind] += 1
        self._open.add(entry)
        try:
            yield entry
        finally:
            self._open.remove(entry)
            self._judge(entry)

    def violate(self, what, detail=""):
        self.violations[what] += 1
        if self.violations.total() <= _SHOWN:
            say(f"VIOLATION: {what}. {detail}")

    def _judge(self, entry):
        if len(entry.endings) != 1:
            self.violate(f"{entry.kind}: {len(entry.endings)} endings", repr(entry))
            return
        [ending] = entry.endings
        self.ended[entry.kind][ending] += 1
        if len(entry.ids) > 1:
            self.violate(f"{entry.kind}: several ids", repr(entry))
        met_outage = ending == UNAVAILABLE and entry.began < self._served_since
        is_excused = met_outage and not entry.outlives_kills
        if ending not in entry.allowed and not is_excused:
            self.violate(f"{entry.kind}: ended as {ending}", repr(entry))
        expected = entry.case.text if ending == ANSWERED else entry.case.text[: len(entry.text)]
        if entry.text != expected:
            self.violate(f"{entry.kind}: wrong text", repr(entry))
