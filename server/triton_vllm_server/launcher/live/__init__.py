"""Follows a model repository while it is served.

Triton's administrative API stays closed, so Triton polls. It would act on every half-written file,
unload a model for a mistake in its config, and repeat a failed load each second. So what it polls
is a private mirror, which shows it only changes that are whole, and takes back those that fail.
"""
