"""CommonMark as a tree for the page to build. It makes no HTML, so none can slip through."""

import re
from typing import Any, Final

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

MAX_CHARACTERS: Final = 100_000
_MAX_NESTING: Final = 40
_MAX_LINK_CHARACTERS: Final = 10 * MAX_CHARACTERS  # references could multiply one long address
_MAX_TOKENS: Final = MAX_CHARACTERS  # and a wide table its empty cells
_SAFE_ADDRESS: Final = re.compile(r"https?://|mailto:", re.IGNORECASE)

Node = str | list[Any]
"""A text, or a tag, its properties and its children."""


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return bool(_SAFE_ADDRESS.match(url))


_PARSER: Final = _Parser("js-default", {"linkify": True, "maxNesting": _MAX_NESTING})
assert _PARSER.linkify
_PARSER.linkify.set({"fuzzy_link": False, "fuzzy_email": False})  # or setup.py would be a site


def blocks_of(text: str) -> list[tuple[int, Node]]:
    """Each with its first line. Past a limit, the text is one plain block and loses nothing."""
    tokens = _PARSER.parse(text) if len(text) <= MAX_CHARACTERS else None
    every = [each for token in tokens or () for each in (token, *(token.children or ()))]
    if (
        tokens is None
        or len(every) > _MAX_TOKENS
        or any(each.level >= _MAX_NESTING - 1 for each in every)
        or sum(len(str(v)) for each in every for v in each.attrs.values()) > _MAX_LINK_CHARACTERS
    ):
        return [(0, ["p", {}, text])]
    return [((each.map or [0])[0], _nodes(each)[0]) for each in SyntaxTreeNode(tokens).children]


def _nodes(node: SyntaxTreeNode) -> list[Node]:
    if node.type in ("link", "image"):  # a picture is not loaded, since that could leak the chat
        address = str(node.attrs.get("href") or node.attrs.get("src", ""))
        link = {"href": address, "target": "_blank", "rel": "noreferrer"}
        link["title"] = "\n".join(filter(None, (str(node.attrs.get("title", "")), address)))
        label: list[Node] = _children(node) if node.type == "link" else [node.content or address]
        return [["a", link, *label]] if address else label
    match node.type:
        case "inline":
            return _children(node)
        case "text":
            return [node.content]
        case "softbreak" | "hardbreak":
            return ["\n"]
        case "code_inline":
            return [["code", {}, node.content]]
        case "fence" | "code_block":
            return [["pre", {"tabIndex": 0}, ["code", {}, node.content.removesuffix("\n")]]]
        case "heading":  # the page has the first level
            return [[f"h{min(int(node.tag[1]) + 1, 6)}", {}, *_children(node)]]
        case "table":
            return [["div", {"className": "table", "tabIndex": 0}, ["table", {}, *_children(node)]]]
    return [[node.tag, node.attrs, *_children(node)]]


def _children(node: SyntaxTreeNode) -> list[Node]:
    return [each for child in node.children for each in _nodes(child)]
