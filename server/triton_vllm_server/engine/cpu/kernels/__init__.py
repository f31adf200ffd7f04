"""The operations of a step, in Python that Numba compiles for this processor. No vLLM.

Kernels take addresses, and sizes at run time, so one compilation serves every model. A row's sums
have one order whatever else is in the batch, which is why nothing here uses `fastmath`.
"""
