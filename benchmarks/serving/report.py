"""The results as Markdown."""

from benchmarks.common import markdown_table
from benchmarks.serving.scores import by_cell, title
from benchmarks.serving.suites import CONTENDERS, peers_of

_HEADER = [
    "Contender",
    "tokens/s",
    "Slowest run",
    "Against its peers",
    "First token, ms (median / p99)",
    "Between pieces, ms",
    "Pieces",
    "Same text",
    "CPU a token, µs",
    "Peak memory, MiB",
]


def render(results):
    parts = [
        "# Serving benchmark",
        f"`{results['command']}` on {results['machine']}; {results['runtime']}. "
        "Each row is the contender's fastest run, and its pieces are per request.",
    ]
    for suite in results["suites"]:
        parts += [f"## {title(suite)}", *_facts(suite)]
        for cell, contenders in by_cell(suite).items():
            rows = [_row(name, contenders) for name in contenders]
            repeats = min(map(len, contenders.values()))
            parts += [f"### {cell}; best of {repeats}", markdown_table(_HEADER, rows)]
    return "\n\n".join(parts) + "\n"


def _facts(suite):
    settings = {key: value for key, value in suite["settings"].items() if key != "model"}
    facts = {
        "Settings": [f"`{key}={value}`" for key, value in (settings | suite["env"]).items()],
        "Precision": [f"{name} {dtype or 'not logged'}" for name, dtype in suite["dtypes"].items()],
        "Time to ready": [f"{name} {time:.1f} s" for name, time in suite["ready_seconds"].items()],
    }
    return [f"{name}: {', '.join(values)}." for name, values in facts.items() if values]


def _row(name, contenders):
    runs = contenders[name]
    best = runs[0]
    same = f"{min(run['same_text'] for run in runs):.1%}" if "same_text" in best else ""
    tokens = best["tokens_per_second"] * best["seconds"]
    cpu = {process: 1e6 * seconds / tokens for process, seconds in best["cpu_seconds"].items()}
    return [
        CONTENDERS[name],
        _number(best["tokens_per_second"]),
        _number(runs[-1]["tokens_per_second"]),
        _against_peers(name, contenders),
        " / ".join(map(_number, best.get("first_token_ms") or ())),
        " / ".join(map(_number, best.get("between_pieces_ms") or ())),
        _number(best["pieces_a_request"]) if "pieces_a_request" in best else "",
        f"**{same}, wrong**" if any(run.get("wrong_text") for run in runs) else same,
        _per_process(cpu, ".1f"),
        _per_process(best["peak_mib"], ",.0f"),
    ]


def _against_peers(name, contenders):
    speeds = {each: runs[0]["tokens_per_second"] for each, runs in contenders.items()}
    peers = [peer for peer in peers_of(name) if peer in speeds]
    return "; ".join(f"{speeds[name] / speeds[peer]:.2f} of {CONTENDERS[peer]}" for peer in peers)


def _number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def _per_process(values, form):
    return ", ".join(f"{name} {value:{form}}" for name, value in sorted(values.items()))
