"""The results as a picture: throughput and first-token latency, a row for each suite."""

import re
import textwrap

from matplotlib.figure import Figure

from benchmarks.serving.scores import by_cell, title
from benchmarks.serving.suites import CONTENDERS

# Greys and purples for the others, and colours for ours, distinct without colour vision too.
_COLOURS = {
    "bare": "#444444",
    "vllm-serve": "#888888",
    "vllm-serve-8": "#c4c4c4",
    "llama.cpp": "#7b3f98",
    "llama.cpp-q8": "#cc99d6",
    "llama.cpp-q4": "#e6cceb",
    "sdk": "#0072b2",
    "llm-client": "#56b4e9",
    "plain-1": "#80cfb9",
    "plain": "#009e73",
    "gateway-1": "#f3cf80",
    "gateway": "#e69f00",
    "gateway-int8": "#d55e00",
    "gateway-int4": "#8c3d00",
    "gateway-q8": "#e69f00",
    "gateway-q4": "#996a00",
}


def draw(results, path):
    suites = results["suites"]
    figure = Figure(figsize=(14, 3.6 * len(suites) + 0.6), layout="constrained")
    rows = figure.subplots(len(suites), 2, squeeze=False, width_ratios=(3, 2))
    for suite, (speed, latency) in zip(suites, rows, strict=True):
        cells = by_cell(suite)
        _bars(speed, cells, lambda run: run["tokens_per_second"])
        speed.set(title=title(suite), ylabel="tokens/s")
        _bars(latency, cells, _first_token)
        latency.set(title="Median first token, streamed", ylabel="ms")
        if latency.patches:
            latency.set_yscale("log")
            latency.set_ylim(bottom=1)
    legend = {
        bars.get_label(): bars for name in CONTENDERS for bars in _containers(rows[:, 0], name)
    }
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=110)


def _first_token(run):
    return run["streamed"] and run.get("first_token_ms") and run["first_token_ms"][0]


def _label(name):
    return CONTENDERS[name].replace("`", "")


def _short(cell):
    return textwrap.fill(
        re.sub(r", streamed completions|, \S+ requests of \d+ tokens", "", cell), 9
    )


def _containers(all_axes, name):
    every = (bars for axes in all_axes for bars in axes.containers)
    return [bars for bars in every if bars.get_label() == _label(name)]


def _bars(axes, cells, read):
    groups = {
        cell: values
        for cell, contenders in cells.items()
        if (values := {name: read(runs[0]) for name, runs in contenders.items() if read(runs[0])})
    }
    width = 0.84 / max(map(len, groups.values()), default=1)
    for place, values in enumerate(groups.values()):
        for rank, (name, value) in enumerate(values.items()):
            position = place + (rank - (len(values) - 1) / 2) * width
            axes.bar(position, value, width, color=_COLOURS[name], label=_label(name))
    axes.set_xticks(range(len(groups)), [*map(_short, groups)], fontsize=7)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.set_axisbelow(True)
