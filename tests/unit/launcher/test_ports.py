from pathlib import Path

from triton_vllm_server.launcher.options import parse
from triton_vllm_server.launcher.ports import claim_addresses


def test_a_chosen_port_is_one_that_the_kernel_gives_to_no_engine_meanwhile():
    low, high = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    options = parse(["--grpc-port=0", "--http-port=0", "--metrics-port=0"])
    ports = {address.port for address in claim_addresses(options).values()}
    assert len(ports) == 3 and not any(low <= port <= high for port in ports)
