"""Plans a model where NVML refuses every question, with a stand-in for the driver's library."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from vllm.engine.arg_utils import AsyncEngineArgs

from triton_vllm_server.config.placement import Placement
from triton_vllm_server.config.planner import allot
from triton_vllm_server.config.settings import Settings
from triton_vllm_server.engine import forking, memory

Path(sys.argv[2], "sitecustomize.py").write_text("""
import ctypes, types
def total(result, device):
    result._obj.value = 20 << 30
ctypes.CDLL = lambda name: types.SimpleNamespace(cuInit=lambda _: 0, cuDeviceTotalMem_v2=total)
""")
args = AsyncEngineArgs(model=sys.argv[1], max_model_len=2048)
model = args.create_model_config()
args.max_num_seqs, os.environ["PYTHONPATH"] = 20_000, sys.argv[2]
refuse = mock.Mock(side_effect=RuntimeError("NVMLError_NoPermission"))
platform = mock.Mock(get_device_total_memory=refuse, get_device_name=refuse)
platform.is_cpu.return_value, platform.device_count.return_value = False, 1
memory.current_platform = forking.current_platform = platform
forking._cuda_has_started = lambda: False

room = memory.room_of(Settings(folder=Path(), engine_args={}), Placement(), args)
demand, found = memory.demand_of(model, args, room, None), {"total": room.total}
for name, others in {"alone": [], "shared": [demand]}.items():
    config = SimpleNamespace(cache_config=(cache := SimpleNamespace(kv_cache_memory_bytes=None)))
    memory.apply_allotment(config, room, allot(demand, others))
    found[name] = [cache.gpu_memory_utilization, cache.kv_cache_memory_bytes]
print(json.dumps(found | {"is_forked": not forking.obstacle()}))
