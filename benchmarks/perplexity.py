"""What `weight_bits` costs in quality: perplexity through a real server, against float32's.

The text is the Python language reference, as it comes with Python in `pydoc_data`. llama.cpp's
Q4_0 is judged by its weights alone, in float32, which spares it the rounding of its inputs.
"""

import argparse
import math
import statistics
from pydoc_data.topics import topics

import httpx

from benchmarks.common import markdown_table, positive, prepare_process
from benchmarks.serving import llama_cpp
from tests.support.endpoints import free_port
from tests.support.hub import download
from tests.support.models import Model
from tests.support.server import Server
from tests.support.weights import SMOLLM

_WORDS = 300
_SIDES = {"float32": {"dtype": "float32"}, "default": {}, "int8": {"weight_bits": 8}}
_SIDES["int4"] = {"weight_bits": 4}


def passages(count):
    """The start of each of the first long topics, by name."""
    texts = (topics[name].split() for name in sorted(topics))
    return [" ".join(words[:_WORDS]) for words in texts if len(words) >= _WORDS][:count]


def logprobs(http, model, text):
    body = {"model": model, "prompt": text, "echo": True, "logprobs": 0, "max_tokens": 0}
    reply = http.post("/v1/completions", json=body).raise_for_status().json()
    return reply["choices"][0]["logprobs"]["token_logprobs"][1:]


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.perplexity", description=__doc__)
    parser.add_argument("--model", default=SMOLLM, help="default: %(default)s")
    parser.add_argument("--passages", type=positive(int), default=16, help="default: %(default)s")
    options = parser.parse_args()
    prepare_process()
    download(options.model)
    models = {name: Model({"model": options.model} | more) for name, more in _SIDES.items()}
    q4_0 = llama_cpp.dequantized(options.model, "q4_0")
    models["q4_0"] = Model({"model": str(q4_0), "dtype": "float32"})
    port, texts = free_port(), passages(options.passages)
    with (
        Server(models, flags=["--gateway-port", port]),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=600) as http,
    ):
        scores = {
            name: [p for text in texts for p in logprobs(http, name, text)] for name in models
        }
    found = {name: math.exp(-statistics.fmean(each)) for name, each in scores.items()}
    print(f"{options.model} on {len(scores['float32']):,} tokens\n")
    rows = [[name, f"{each:.3f}", f"{each / found['float32']:.3f}"] for name, each in found.items()]
    print(markdown_table(["Weights", "Perplexity", "Ratio"], rows))


if __name__ == "__main__":
    main()
