"""The results as Markdown."""

from benchmarks.common import markdown_table
from benchmarks.serving import targets
from benchmarks.serving.scores import by_cell, title
from benchmarks.serving.suites import CONTENDERS

_HEADER = [
    "Contender",
    "tokens/s",
    "Slowest run",
    "/ `vllm serve`",
    "First token, ms (median / p99)",
    "Between pieces, ms",
    "Pieces",
    "Same text",
    "CPU, s",
    "Peak memory, MiB",
]


def render(results):
    parts = [
        "# Serving benchmark",
        f"`{results['command']}` on {results['machine']}; {results['runtime']}. "
        "Each row is the contender's fastest run, and its pieces are per request.",
    ]
    if assessed := targets.assess(results["suites"]):
        rows = [_target_row(target) for target in assessed]
        parts += ["## Targets", markdown_table(["Ratio", "Measured", "Target", "Met"], rows)]
    for suite in results["suites"]:
        parts += [f"## {title(suite)}", *_facts(suite)]
        for cell, contenders in by_cell(suite).items():
            rival = contenders.get("vllm-serve", [None])[0]
            rows = [_row(name, runs, rival) for name, runs in contenders.items()]
            repeats = min(map(len, contenders.values()))
            parts += [f"### {cell}; best of {repeats}", markdown_table(_HEADER, rows)]
    return "\n\n".join(parts) + "\n"


def _target_row(target):
    limit = f"{'at most' if target.is_ceiling else 'at least'} {target.limit:.2f}"
    return [target.what, f"{target.measured:.2f}", limit, "yes" if target.met else "**no**"]


def _facts(suite):
    settings = {key: value for key, value in suite["settings"].items() if key != "model"}
    facts = {
        "Settings": [f"`{key}={value}`" for key, value in (settings | suite["env"]).items()],
        "Precision": [f"{name} {dtype or 'not logged'}" for name, dtype in suite["dtypes"].items()],
        "Time to ready": [f"{name} {time:.1f} s" for name, time in suite["ready_seconds"].items()],
    }
    return [f"{name}: {', '.join(values)}." for name, values in facts.items() if values]


def _row(name, runs, rival):
    best = runs[0]
    same = f"{min(run['same_text'] for run in runs):.1%}"
    return [
        CONTENDERS[name],
        _number(best["tokens_per_second"]),
        _number(runs[-1]["tokens_per_second"]),
        f"{best['tokens_per_second'] / rival['tokens_per_second']:.2f}" if rival else "",
        " / ".join(map(_number, best.get("first_token_ms") or ())),
        " / ".join(map(_number, best.get("between_pieces_ms") or ())),
        _number(best["pieces_a_request"]) if "pieces_a_request" in best else "",
        f"**{same}, wrong**" if any(run["wrong_text"] for run in runs) else same,
        _per_process(best["cpu_seconds"], ".1f"),
        _per_process(best["peak_mib"], ",.0f"),
    ]


def _number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def _per_process(values, form):
    return ", ".join(f"{name} {value:{form}}" for name, value in sorted(values.items()))
