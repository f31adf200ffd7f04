"""vLLM's two routes for tokens."""

from msgspec import Raw
from msgspec.json import encode

from triton_vllm_protocol.answers import Answer
from triton_vllm_protocol.dialects.codec import Codec, read_prompts
from triton_vllm_protocol.dialects.openai import read_chat
from triton_vllm_protocol.requests import Tokenize
from triton_vllm_protocol.sampling import FIELDS, PROMPT_FIELDS
from triton_vllm_protocol.values import Fields, refusal, text


class Tokenization(Codec):
    task, summary = None, "The token ids of a text or a chat"
    example = {"model": "vllm_model", "prompt": "one, two, three,"}

    def _read(self, body: Fields) -> Tokenize:
        prompt = read_chat(body) if "messages" in body.given else body.require("prompt", text)
        self._shows_pieces = body.flag("return_token_strs")
        sampling = self._sampling(body, PROMPT_FIELDS, own=FIELDS.keys() - PROMPT_FIELDS)
        return Tokenize([prompt], sampling, with_pieces=self._shows_pieces)

    def whole(self, answer: Answer) -> bytes:
        def joined(name: str) -> Raw:  # in parts, each a short call
            parts = (encode(getattr(part, name))[1:-1] for part in answer.tokens)
            return Raw(b"[%b]" % b",".join(filter(None, parts)))

        return encode(
            {
                "count": sum(len(part.token_ids) for part in answer.tokens),
                "max_model_len": answer.tokens[0].context_length,
                "tokens": joined("token_ids"),
                "token_strs": joined("pieces") if self._shows_pieces else None,
            }
        )


class Detokenization(Codec):
    task, summary = None, "The text of token ids"
    example = {"model": "vllm_model", "tokens": [100, 200]}

    def _read(self, body: Fields) -> Tokenize:
        tokens = body.given.get("tokens")
        if type(tokens) is not list or (tokens and read_prompts("tokens", tokens) != [tokens]):
            raise refusal("tokens", "a list of token ids", tokens)
        return Tokenize([tokens], echo=True)

    def whole(self, answer: Answer) -> bytes:
        return encode({"prompt": "".join(part.text for part in answer.tokens)})
