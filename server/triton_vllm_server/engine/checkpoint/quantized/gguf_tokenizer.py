"""A GGUF file's tokenizer and chat template. transformers builds most of it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Final

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from triton_vllm_protocol.values import brief
from triton_vllm_server.config.settings import SettingsError

_AS_GPT_2: Final = ("default", "gpt-2", "phi-2", "olmo", "mpt", "jais")
_DIGITS_APART: Final = ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone")
_WHOLE_WORDS_FIRST: Final = ("llama3", "llama-v3", "llama-bpe", "falcon3", "tekken")
_CONTROL: Final = 3  # a type of token
_WORD_START: Final = "\N{LOWER ONE EIGHTH BLOCK}"


def write_tokenizer(file: Path, metadata: Mapping[str, Any]) -> None:
    """Beside the file, which must be alone in its folder."""
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    if own["model"] == "bert":
        tokenizer = _word_pieces(own)
    else:
        tokenizer = PreTrainedTokenizerFast.from_pretrained(file.parent, gguf_file=file.name)
        if own["model"] == "gpt2":
            _split_words(tokenizer.backend_tokenizer, own.get("pre", "default"))
        is_begun = own.get(
            "add_bos_token", own["model"] == "llama" or own.get("pre") in _WHOLE_WORDS_FIRST
        )
        marks = (
            [own["bos_token_id"]] if is_begun else [],
            [own["eos_token_id"]] if own.get("add_eos_token") else [],
        )
        _mark_ends(tokenizer.backend_tokenizer, *marks)
    tokenizer.backend_tokenizer.save(str(file.with_name("tokenizer.json")))
    config = {name: getattr(tokenizer, name) for name in tokenizer.SPECIAL_TOKENS_ATTRIBUTES}
    config = {name: token for name, token in config.items() if isinstance(token, str)}
    config |= {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    file.with_name("tokenizer_config.json").write_text(json.dumps(config))
    if template := metadata.get("tokenizer.chat_template"):
        file.with_name("chat_template.jinja").write_text(template, "utf-8")


def _split_words(backend: Any, style: str) -> None:
    """Given a style that it does not know, transformers splits as GPT-2 does, without a word."""
    backend.model.ignore_merges = style in _WHOLE_WORDS_FIRST
    if style in _DIGITS_APART:
        steps = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    elif style not in _AS_GPT_2 and isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel):
        raise SettingsError(
            f"its tokenizer splits words in a way that is not known here, {brief(style)}. Set "
            'model.json\'s "tokenizer" to the model that it was made from'
        )


def _mark_ends(backend: Any, before: list[int], after: list[int]) -> None:
    names = {f"[{id}]": id for id in before + after}
    special = [
        {"id": n, "ids": [id], "tokens": [backend.id_to_token(id)]} for n, id in names.items()
    ]
    single = [*(f"[{id}]" for id in before), "$A", *(f"[{id}]" for id in after)]
    pair = [*single, "$B:1", *(f"[{id}]:1" for id in after)]
    backend.post_processor = processors.TemplateProcessing(single, pair, special)


def _word_pieces(own: Mapping[str, Any]) -> Any:
    """The file marks the pieces that begin a word, where BERT marks the others."""
    vocabulary, special = {}, []
    for id, (token, kind) in enumerate(zip(own["tokens"], own["token_type"], strict=True)):
        is_marked = token.startswith("[") and token.endswith("]") and len(token) > 2
        piece = token if is_marked else token[1:] if token.startswith(_WORD_START) else f"##{token}"
        vocabulary[piece] = id
        special += [piece] * (kind == _CONTROL)
    backend = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer(lowercase="A" not in vocabulary)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    backend.add_special_tokens(special)
    _mark_ends(backend, [vocabulary["[CLS]"]], [vocabulary["[SEP]"]])
    names = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "pad", "cls", "sep")}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **names)
