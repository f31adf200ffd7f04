"""What our own step tells the scheduler."""

from vllm.v1.outputs import ModelRunnerOutput


class CheckedOutput(ModelRunnerOutput):  # type: ignore[misc]
    """From a runner that checks drafts without a `speculative_config`."""
