"""`--plan`. Only the runtime's Python can read a model's configuration."""

import subprocess

from triton_vllm_server.launcher import command, models
from triton_vllm_server.launcher.console import LaunchError
from triton_vllm_server.launcher.options import Options
from triton_vllm_server.launcher.runtime.choose import choose_runtime
from triton_vllm_server.launcher.workspace import Workspace

_PRINT = (
    "import sys; sys.path.insert(0, sys.argv[1]);"
    "from triton_vllm_server.engine.plan import print_plan;"
    "sys.exit(print_plan(sys.argv[2], int(sys.argv[3])))"
)


def plan(options: Options) -> int:
    if isinstance(repository := options.model_repository, str):
        raise LaunchError("--plan cannot read a repository in a cloud store.\nCopy it here.")
    with Workspace.create() as workspace:
        if repository:
            models.check_repository(repository)
        else:
            models.write_repository(models.plan_models(options), repository := workspace.repository)
        runtime = choose_runtime(options)
        workspace.install_backend(runtime.backends, models.template_folder() / "1" / "model.py")
        workspace.temporary.mkdir()
        environment = command.triton_environment(options, runtime, workspace)
        environment.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
        card = round((options.gpu_memory or 0) * 2**30)
        line = [runtime.python, "-P", "-c", _PRINT, workspace.code, repository, card]
        return subprocess.run(list(map(str, line)), env=environment).returncode
