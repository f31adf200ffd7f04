"""The OpenAPI document, and a page made from it that loads nothing from elsewhere."""

import html
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib.metadata import version
from typing import Any, Final

from starlette.responses import HTMLResponse, Response
from starlette.routing import compile_path

from triton_vllm_gateway.http.request import ApiRequest
from triton_vllm_gateway.http.responses import json_response
from triton_vllm_gateway.http.routing import Operation
from triton_vllm_protocol.dialects.codec import JSON

Sections = Mapping[str, Sequence[Operation]]

_TYPES: Final = {str: "string", int: "integer", float: "number", bool: "boolean"}
_PAGE: Final = """<!doctype html>
<html lang="en"><meta charset="utf-8"><title>llm-gateway</title>
<meta name="viewport" content="width=device-width"><meta name="color-scheme" content="light dark">
<style>
body {{ font: 16px/1.5 system-ui; max-width: 52rem; margin: 2rem auto; padding: 0 1rem }}
dt {{ font: bold 1em monospace; margin-top: 1rem }}
pre {{ background: #8882; padding: .5rem; white-space: pre-wrap }}
</style>
<h1>llm-gateway</h1>
<p>Each example shows a route's main fields. For tools: <a href="openapi.json">openapi.json</a>.</p>
{sections}
</html>
"""


def describe(sections: Sections, is_guarded: Callable[[], bool]) -> list[Operation]:
    def shown(request: ApiRequest) -> Sections:
        return {
            title: each
            for title, each in sections.items()
            if request.key.manages or not each[0].for_admins
        }

    async def send_document(request: ApiRequest) -> Response:
        return json_response(_document(shown(request), is_guarded()))

    async def send_page(request: ApiRequest) -> Response:
        return HTMLResponse(_PAGE.format(sections="\n".join(_page_lines(shown(request)))))

    return [
        Operation("GET", "/openapi.json", send_document, "The routes, for tools"),
        Operation("GET", "/docs", send_page, "The routes, for people"),
    ]


def _document(sections: Sections, guarded: bool) -> dict[str, Any]:
    paths: dict[str, dict[str, Any]] = {}
    for title, operations in sections.items():
        for operation in operations:
            _, path, parameters = compile_path(operation.path)
            entry = {"tags": [title], **_entry(operation, parameters, guarded)}
            paths.setdefault(path, {})[operation.method.lower()] = entry
    return {
        "openapi": "3.1.0",
        "info": {"title": "llm-gateway", "version": version("triton-vllm")},
        "paths": paths,
        "components": {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


def _entry(operation: Operation, parameters: Iterable[str], guarded: bool) -> dict[str, Any]:
    in_path = {"in": "path", "required": True, "schema": {"type": "string"}}
    entry: dict[str, Any] = {
        "summary": operation.summary,
        "parameters": [{"name": name, **in_path} for name in parameters],
        "security": [{"key": []}] if guarded and operation.needs_key else [],
        "responses": {"200": {"description": "Success"}, "default": {"description": "An error"}},
    }
    if operation.example is not None:
        content = {"schema": _schema(operation.example), "example": operation.example}
        entry["requestBody"] = {"required": True, "content": {JSON: content}}
    return entry


def _schema(example: Any) -> dict[str, Any]:
    if isinstance(example, Mapping):
        properties = {name: _schema(value) for name, value in example.items()}
        return {"type": "object", "properties": properties, "additionalProperties": True}
    if isinstance(example, list):
        return {"type": "array", "items": _schema(example[0])}
    return {"type": _TYPES[type(example)]}


def _page_lines(sections: Sections) -> Iterator[str]:
    for title, operations in sections.items():
        yield f"<h2>{html.escape(title)}</h2><dl>"
        for each in operations:
            yield f"<dt>{each.method} {compile_path(each.path)[1]}<dd>{html.escape(each.summary)}"
            if each.example is not None:
                yield f"<pre>{html.escape(json.dumps(each.example))}</pre>"
        yield "</dl>"
