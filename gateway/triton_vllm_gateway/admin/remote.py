"""What the commands that manage a gateway share: the way to its `/admin` routes, and tables."""

import os
import ssl
from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final
from urllib.parse import quote

import httpx

from triton_vllm_client.connection_flags import KEY_VARIABLE
from triton_vllm_gateway.flags import http_url
from triton_vllm_protocol.errors import TritonVLLMError

USUAL_GATEWAY: Final = "http://localhost:9000"
_TIMEOUT: Final = httpx.Timeout(None, connect=10)  # an adapter may need a new engine


def add_gateway_flags(add: Callable[..., object], default: str | None) -> None:
    about = f"the gateway to ask, with the admin key in ${KEY_VARIABLE}"
    add(
        "--gateway",
        type=http_url,
        default=default,
        metavar="URL",
        help=about + " (%(default)s)" * bool(default),
    )
    add("--tls-ca", metavar="FILE", help="the authority behind its certificate, as PEM")


def ask(args: Namespace, method: str, *path: str, **options: Any) -> Any:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise TritonVLLMError(
            f"put an admin key in {KEY_VARIABLE}; `llm-gateway keys add NAME --admin` makes one"
        )
    url = "/".join([args.gateway.removesuffix("/v1"), "admin", *(quote(each, "") for each in path)])
    try:
        options |= {"verify": ssl.create_default_context(cafile=args.tls_ca), "timeout": _TIMEOUT}
        reply = httpx.request(method, url, headers={"authorization": f"Bearer {key}"}, **options)
        answer = reply.json()
        if reply.is_success:
            return answer
        message = str(answer["error"]["message"])
    except (httpx.HTTPError, OSError) as error:
        raise TritonVLLMError(f"cannot ask {args.gateway}: {error}") from None
    except (ValueError, KeyError, TypeError):
        raise TritonVLLMError(
            f"{args.gateway} answers {reply.status_code}, and not as a gateway"
        ) from None
    if message.startswith("there is no route"):
        message = f"{KEY_VARIABLE} is not an admin key of {args.gateway}"
    raise TritonVLLMError(printable(message))


def print_table(headings: str, rows: Iterable[Sequence[object]]) -> None:
    lines = [headings.split(), *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
