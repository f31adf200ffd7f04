"""Every change that we make to vLLM, a file each, with its reason and the releases that need it.

`internals.py` lists each name that they touch, so that none can stop working in silence.
"""
