"""Checkpoints that we unpack ourselves: GGUF files, and on a CPU those with 4-bit weights.

To vLLM they are models without quantization. Our loader gives it each tensor as floats, marked with
the grid that they lie on, and the CPU's step packs them again without loss.
"""
