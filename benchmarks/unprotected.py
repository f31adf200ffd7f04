"""Appended to a model.py, it sends each FINAL flag with the last data, as NVIDIA's backend does.

That is the cancellation benchmark's control: a storm that Triton survives even so shows nothing.
"""

from triton_vllm_server.backend import instance
from triton_vllm_server.backend.wire import outbox


class UnprotectedOutbox(outbox.Outbox):
    def __init__(self, *args, **kwargs):
        self._held = {}
        super().__init__(*args, **kwargs)

    def _carry_out(self, key, entry, order):
        if order is None:
            self._send_final(key, self._held.pop(key, None))
        elif response := order() if callable(order) else order:
            if earlier := self._held.get(key):
                entry.sender.send(earlier, final=False)
            self._held[key] = response


instance.Outbox = UnprotectedOutbox
