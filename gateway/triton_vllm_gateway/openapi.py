"""The OpenAPI document, and a page made from it that loads nothing from elsewhere."""

import html
import json
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any, Final

from triton_vllm_gateway.exchange import JSON, Exchange
from triton_vllm_gateway.routes import Route

Sections = Mapping[str, Sequence[Route]]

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


def describe(sections: Sections, *, guarded: bool) -> list[Route]:
    document, page = _document(sections, guarded), _page(sections).encode()

    async def send_document(exchange: Exchange) -> None:
        await exchange.reply_json(document)

    async def send_page(exchange: Exchange) -> None:
        await exchange.reply(200, page, "text/html; charset=utf-8")

    return [
        Route("GET", "/openapi.json", send_document, "The routes, for tools"),
        Route("GET", "/docs", send_page, "The routes, for people"),
    ]


def _document(sections: Sections, guarded: bool) -> dict[str, Any]:
    return {
        "openapi": "3.1.0",
        "info": {"title": "llm-gateway", "version": version("triton-vllm")},
        "paths": {
            route.path: {route.method.lower(): _operation(title, route, guarded)}
            for title, routes in sections.items()
            for route in routes
        },
        "components": {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


def _operation(title: str, route: Route, guarded: bool) -> dict[str, Any]:
    operation: dict[str, Any] = {
        "tags": [title],
        "summary": route.summary,
        "security": [{"key": []}] if guarded and route.needs_key else [],
        "responses": {"200": {"description": "Success"}, "default": {"description": "An error"}},
    }
    if name := route.path.partition("{")[2].rstrip("}"):
        parameter = {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        operation["parameters"] = [parameter]
    if route.example is not None:
        content = {"schema": _schema(route.example), "example": route.example}
        operation["requestBody"] = {"required": True, "content": {JSON: content}}
    return operation


def _schema(example: Any) -> dict[str, Any]:
    if isinstance(example, Mapping):
        properties = {name: _schema(value) for name, value in example.items()}
        return {"type": "object", "properties": properties, "additionalProperties": True}
    if isinstance(example, list):
        return {"type": "array", "items": _schema(example[0])}
    return {"type": _TYPES[type(example)]}


def _page(sections: Sections) -> str:
    lines = []
    for title, routes in sections.items():
        lines.append(f"<h2>{html.escape(title)}</h2><dl>")
        for route in routes:
            lines.append(f"<dt>{route.method} {route.path}</dt><dd>{html.escape(route.summary)}")
            if route.example is not None:
                lines.append(f"<pre>{html.escape(json.dumps(route.example))}</pre>")
            lines.append("</dd>")
        lines.append("</dl>")
    return _PAGE.format(sections="\n".join(lines))
