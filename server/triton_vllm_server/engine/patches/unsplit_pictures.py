"""Counts one patch in a picture that SmolVLM does not split.

vLLM 0.29 needs it: it counts none, which kills the engine.
"""


def count_unsplit_pictures() -> None:
    from vllm.model_executor.models.idefics3 import Idefics3ProcessingInfo as Info

    count = Info.get_num_patches
    Info.get_num_patches = lambda self, **picture: max(count(self, **picture), 1)
