"""Compare our serving path with the bare engine, `vllm serve` and llama.cpp, in one run.

The headline cell alone:     --models tiny --streams 256 --modes streamed
One pair, in a few minutes:  the same, with --contenders vllm-serve gateway-1
A larger model, as on a GPU: --models Qwen/Qwen2.5-1.5B-Instruct --streams 1 64 256
To profile, keep a server up with --serve, and load it with --attach.
"""

import argparse
import json
import shlex
import subprocess
import sys
from pathlib import Path

from benchmarks.common import describe_machine, find_device, positive, prepare_process, say
from benchmarks.serving import plot, report, suites, tournament
from benchmarks.serving.arena import MODEL_NAME, Arena, our_server, vllm_serve
from benchmarks.serving.scores import title
from tests.support.processes import role
from tests.support.runtime import CACHE, content_key, runtime_python


def engine_argument(text):
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"must be KEY=VALUE, not {text!r}")
    try:
        return key, json.loads(value)
    except ValueError:
        return key, value


def parse_options():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.serving",
        description=__doc__,
        epilog="What is left out is chosen to suit each model. Differing texts exit with 1.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, count = parser.add_argument, positive(int)
    add(
        "--models", nargs="+", metavar="MODEL", help="tiny, tiny-parsers, smollm, an id or a folder"
    )
    add("--settings", nargs="+", choices=["matched", "untuned"], help="the same for all, or none")
    add("--contenders", nargs="+", choices=suites.CONTENDERS)
    add("--streams", nargs="+", type=count, metavar="N", help="requests open at once")
    add("--modes", nargs="+", choices=suites.MODES)
    add("--adapters", nargs="+", choices=["without", "with"], help="with: two, in turn")
    add("--repeats", type=count, metavar="N")
    add("--requests", type=count, metavar="N", help="in each run; at least one a stream")
    add("--max-tokens", type=count, metavar="N")
    add(
        "--engine-arg",
        action="append",
        default=[],
        type=engine_argument,
        metavar="KEY=VALUE",
        help="a vLLM engine argument for every contender",
    )
    add("--out", type=Path, default=Path("results/serving"), help="default: %(default)s")
    add("--serve", action="store_true", help="only keep our server up, with the first settings")
    add("--attach", metavar="HOST:PORT", help="run our contenders against this Triton")
    add("--attach-model", default=MODEL_NAME, metavar="NAME", help="default: %(default)s")
    add("--attach-gateway", type=count, metavar="PORT", help="a running gateway on this machine")
    return parser, parser.parse_args()


def vllm_version():
    script = "from importlib.metadata import version; print(version('vllm'))"
    return subprocess.check_output([runtime_python(), "-c", script], text=True).strip()


def serve(suite):
    with our_server(suite) as server:
        pids = {role(process): process.pid for process in server.processes()}
        print(f"--attach {server.grpc}")
        print(*(f"{name} {pids.get(name)}" for name in ("triton", "stub", "engine")), sep=", ")
        print(f"The log is {server.log_path}", flush=True)
        server.process.wait()


def warm_caches(suite, device):
    """`vllm serve` compiles the model on its first start, which is no fair time to ready."""
    done = CACHE / "started" / content_key(runtime_python(), suite.settings)
    if not done.exists():
        say("A first start, not timed, to fill the caches")
        with vllm_serve(suite, device) as server:
            server.wait_until_ready()
        done.parent.mkdir(parents=True, exist_ok=True)
        done.touch()


def measure(suite, device, options):
    say(f"Starting: {title({'model': suite.name, 'tuning': suite.tuning})}")
    if suite.tuning == "untuned" and "vllm-serve" in suite.contenders:
        warm_caches(suite, device)
    with Arena(suite, device) as arena:
        if options.attach:
            arena.attach(options.attach, options.attach_model, options.attach_gateway)
        else:
            arena.start()
        return tournament.play(arena)


def save(results, folder):
    (folder / "results.json").write_text(json.dumps(results, indent=1))
    (folder / "results.md").write_text(report.render(results))
    plot.draw(results, folder / "results.png")


def main():
    parser, options = parse_options()
    prepare_process()
    device = find_device()
    planned = suites.plan(options, device)
    if not planned or not planned[0].matches:
        parser.error("none of those contenders takes part in those workloads")
    if options.serve:
        return serve(planned[0])
    options.out.mkdir(parents=True, exist_ok=True)
    results = {
        "command": " ".join([parser.prog, *map(shlex.quote, sys.argv[1:])]),
        "machine": describe_machine() + (", with a GPU" if device == "gpu" else ""),
        "runtime": "an attached server" if options.attach else f"vLLM {vllm_version()}",
        "suites": [],
    }
    for suite in planned:
        results["suites"].append(measure(suite, device, options))
        save(results, options.out)
    print(report.render(results))
    say(f"The JSON, the tables and the plot are in {options.out}")
    if any(run.get("wrong_text") for suite in results["suites"] for run in suite["runs"]):
        return "The contenders returned different texts."
    return None


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
