"""Command lines from the deployment files, read by the commands' own parsers."""

import re

from triton_vllm_gateway.cli import build_parser as gateway_parser
from triton_vllm_server.launcher.options import parse as parse_server

_UNITS = {"h": 3600, "m": 60, "s": 1}


def parse(command):
    """The options that `command` sets. A flag that the program would refuse ends the check."""
    program, *arguments = command
    parsers = {"llm-server": parse_server, "llm-gateway": gateway_parser().parse_args}
    return parsers[program](arguments)


def seconds(duration):
    """From Compose's form, such as 2m10s."""
    return sum(int(count) * _UNITS[unit] for count, unit in re.findall(r"(\d+)([hms])", duration))
