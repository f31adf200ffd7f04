"""Settings for a CPU, chosen from the machine and the model. The user's own always win."""

import argparse
import logging
import os
from collections.abc import Mapping
from typing import Any

import torch
from vllm.config import CompilationConfig
from vllm.engine.arg_utils import AsyncEngineArgs

from triton_vllm_server.config import machine
from triton_vllm_server.config.settings import SettingsError
from triton_vllm_server.engine import internals
from triton_vllm_server.engine.checkpoint.quantized.grids import stored_quantization
from triton_vllm_server.engine.checkpoint.sizes import count_parameters
from triton_vllm_server.engine.cpu.kernels import processor
from triton_vllm_server.engine.patches.module_scan import survive_the_module_scan
from triton_vllm_server.engine.versions import is_tested_on_a_cpu

_log = logging.getLogger(__name__)

SHARE_CORES_VARIABLE = "TRITON_VLLM_SHARE_CORES"
"""Tells the worker that the number of threads is our choice, and so may yield to other engines."""
WEIGHT_BITS = "triton_vllm_weight_bits"
"""A key of vLLM's `additional_config`."""
WORKER = f"{__package__}.worker.Worker"

_BLOCK_TOKENS = 32
_WEIGHTS_SHARE = 0.5
"""Of this model's memory, what float32 weights may take."""
_PARAMETERS_PER_THREAD = 10_000_000
"""With fewer, threads spend longer waiting for each other than multiplying."""


def apply_cpu_defaults(
    args: argparse.Namespace, given: Mapping[str, Any], memory: float, weight_bits: int | None
) -> None:
    survive_the_module_scan()
    model = AsyncEngineArgs.from_cli_args(args).create_model_config()
    parameters = count_parameters(model)
    fits = 4 * parameters <= memory * _WEIGHTS_SHARE
    if "dtype" not in given and not model.quantization:
        has_few_bits = weight_bits or stored_quantization(model).get("bits")
        if processor.HAS_BFLOAT16 and (has_few_bits or _suits_bfloat16(model)):
            args.dtype = "bfloat16"
        elif fits:
            args.dtype = "float32"

    workers = args.tensor_parallel_size * args.pipeline_parallel_size
    must_be_vllms = model.use_mla or model.is_hybrid or args.nnodes > 1  # as on the other nodes
    if "block_size" not in given and not must_be_vllms:
        args.block_size = _BLOCK_TOKENS  # vLLM's 128 would never reuse a short system prompt
    _choose_executor(args, workers, parameters)
    _choose_compilation(args, given)
    fits_our_worker = _has_what_our_worker_needs()
    if weight_bits:
        _check_weight_bits(args, model, fits_our_worker)
        args.additional_config = {**args.additional_config, WEIGHT_BITS: weight_bits}
    if args.worker_cls == "auto" and fits_our_worker:
        args.worker_cls = WORKER
    _log.info(
        "on this CPU: dtype %s, %s threads",
        str(model.dtype).removeprefix("torch.") if args.dtype == "auto" else args.dtype,
        os.environ.get("OMP_NUM_THREADS", "vLLM's choice of"),
    )


def _suits_bfloat16(model: Any) -> bool:
    """An encoder's time is all arithmetic. A decoder reads as many bytes in float32, exactly."""
    has_encoder = model.attn_type in ("encoder_only", "encoder_decoder")
    return has_encoder or getattr(model.hf_config, "dtype", None) is torch.bfloat16


def _has_what_our_worker_needs() -> bool:
    changes = [] if is_tested_on_a_cpu() else list(internals.compare(internals.CPU_INTERNALS))
    if changes:
        _log.warning("this vLLM runs the model itself, which is slower: %s", changes[0])
    return not changes


def _check_weight_bits(args: argparse.Namespace, model: Any, fits_our_worker: bool) -> None:
    obstacles = {
        "needs an older vLLM on a CPU": not fits_our_worker,
        "needs an x86-64 processor with AVX2": not processor.IS_SUPPORTED,
        "is for dense models on a CPU, and this one has experts": model.get_num_experts(),
        "cannot be compiled on a CPU: it needs enforce_eager, and no pipeline parallelism": (
            not args.enforce_eager
        ),
        "cannot go with a worker_cls of your own": args.worker_cls != "auto",
    }
    for words, is_there in obstacles.items():
        if is_there:
            raise SettingsError(f"model.json: weight_bits {words}")


def _choose_executor(args: argparse.Namespace, workers: int, parameters: int) -> None:
    local_workers = max(workers * args.data_parallel_size // args.nnodes, 1)
    if "VLLM_CPU_OMP_THREADS_BIND" in os.environ:
        return  # binding is the work of vLLM's default executor
    if workers == 1 and args.distributed_executor_backend in (None, "uni"):
        # vLLM's default runs the model in a further process, and spins a core to wait for it.
        os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    elif machine.memory_nodes() >= local_workers > 1:
        return  # vLLM gives each worker a node of its own
    else:
        os.environ["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
    threads = min(machine.usable_cores() // local_workers, parameters // _PARAMETERS_PER_THREAD)
    if "OMP_NUM_THREADS" not in os.environ:
        os.environ["OMP_NUM_THREADS"] = str(max(threads, 1))
        os.environ[SHARE_CORES_VARIABLE] = "1"


def _choose_compilation(args: argparse.Namespace, given: Mapping[str, Any]) -> None:
    """Compiling needs a C++ compiler, and takes longer than all the rest of a start."""
    if "compilation_config" in given or "optimization_level" in given:
        return
    if args.pipeline_parallel_size > 1:
        # A pipeline dies in plain eager mode on a CPU. Tracing once, uncompiled, is its equal.
        args.enforce_eager = False
        args.compilation_config = CompilationConfig(mode=2, backend="eager")
    elif "enforce_eager" not in given:
        args.enforce_eager = True
    if args.enforce_eager:
        # Or the sampler compiles itself at the first request for logprobs, while all others wait.
        os.environ.setdefault("TORCH_COMPILE_DISABLE", "1")
