"""The kinds of work that a model takes, however they arrive. Each task has one typed request."""

from typing import Any, ClassVar, Final, Literal

from msgspec import Struct, json

Message = dict[str, Any]
"""A chat message in OpenAI's form."""

MAX_SEQUENCES: Final = 4096
"""Of one request: its prompts, inputs or documents, times its choices."""


class Tool(Struct, omit_defaults=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class Chat(Struct, omit_defaults=True):
    """A conversation, and what its template and the parsers of its answer need to know."""

    messages: list[Message]
    parse: bool = False  # tell the answer's reasoning and tool calls from its text
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    include_reasoning: bool = True
    thinking_budget: int | None = None  # ignored by a model that does not think
    may_merge_system: bool = False  # if the template takes a system message only at the start
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = {}


Prompt = str | list[int] | Chat


class Resume(Struct, omit_defaults=True):
    """What the caller already has of one choice of an answer that broke off."""

    token_ids: list[int]
    finished: bool = False
    cumulative_logprob: float = 0.0


class _Request(Struct, tag_field="kind", tag=str.lower, omit_defaults=True):
    task: ClassVar[str | None] = None  # that a model needs for it, of `tasks.TASKS`

    prompts: list[Prompt] = []
    sampling: dict[str, Any] = {}  # of `sampling.FIELDS`

    @property
    def adapter(self) -> str | None:
        """None is the model's default adapter, and "" the base model."""
        return self.sampling.get("lora_name")

    def text_bytes(self) -> int:
        return sum(map(text_bytes, self.prompts))

    @property
    def sequences(self) -> int:
        return (len(self.prompts) or 1) * int(self.sampling.get("n", 1))


class Generate(_Request):
    """Each prompt gets `n` choices, which are numbered through all the prompts."""

    task = "generate"

    images: list[bytes] = []
    stream: bool = False
    echo: bool = False  # `Started` must bring the prompt
    must_fit: bool = False  # refuse a `max_tokens` beyond the context, and do not cut it to fit
    default_max_tokens: int | None = None  # the most tokens, if `max_tokens` is None
    coalesce: bool = False  # a busy server may send several tokens in one `Delta`
    resume: list[Resume] | None = None  # one for each choice; only what is new is sent


class Label(_Request):
    """One `Vector` has, for each label, the logprob that the answer to the prompt is that label."""

    task = "generate"

    labels: list[str] = []


class Pool(_Request):
    """Each prompt gets a `Vector`. This asks for the model's raw output, of whatever kind."""

    task = "pool"

    output: str | None = None  # vLLM's name for the kind that the caller expects
    use_activation: bool | None = None
    prompt_name: str | None = None  # of those that the model was saved with
    input_type: str | None = None  # picks one of them by its purpose


class Embed(Pool):
    task = "embed"

    dimensions: int | None = None


class Classify(Pool):
    task = "classify"


class Rerank(Pool):
    """The prompts are documents. They share one query, or have one each."""

    task = "rerank"

    queries: list[Prompt] = []
    max_tokens_per_query: int = 0
    max_tokens_per_doc: int = 0
    chat_template_kwargs: dict[str, Any] = {}


class Tokenize(_Request):
    """Render one prompt as generation would, whatever its length."""

    echo: bool = False  # also give its text
    with_pieces: bool = False  # and each token's entry in the vocabulary


class Transcribe(_Request):
    task = "transcribe"

    audio: bytes = b""
    translate: bool = False
    timestamps: bool = False
    stream: bool = False
    language: str | None = None
    to_language: str | None = None
    prompt: str = ""  # the text that came before the recording
    hotwords: str | None = None


Request = Generate | Label | Pool | Embed | Classify | Rerank | Tokenize | Transcribe


def text_bytes(prompt: Prompt) -> int:
    """Its size without its pictures. A token id counts as four bytes."""
    if not isinstance(prompt, Chat):
        return len(prompt.encode()) if isinstance(prompt, str) else 4 * len(prompt)
    texts = [message.get("content") for message in prompt.messages]
    parts = [part for each in texts if type(each) is list for part in each if type(part) is dict]
    texts += (part.get(key) for part in parts for key in ("text", "refusal", "thinking", "name"))
    more = [prompt.tools, prompt.chat_template_kwargs]
    size = len(json.encode(more)) if any(more) else 0
    return size + sum(len(text.encode()) for text in texts if type(text) is str)
