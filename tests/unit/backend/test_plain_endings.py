"""A plain client gets one ending, also where an abort comes just after the last token."""

from unittest import mock

import pytest

from triton_vllm_protocol.events import Delta, Failed, Started
from triton_vllm_protocol.requests import Generate
from triton_vllm_protocol.wire.plain_reply import PlainResponder


@pytest.mark.parametrize(("finished", "error"), [(1, "CANCELLED: late"), (2, None)])
def test_an_answer_that_is_whole_does_not_also_fail(finished, error):
    request, outbox = Generate(["a"], sampling={"n": 2}, stream=True), mock.Mock()
    responder = PlainResponder(outbox, 7, mock.Mock(request=request, codec=None), lambda: None)
    responder.emit(Started(1, 1))
    for index in range(finished):
        responder.emit(Delta(1, index, "b", [5], finish_reason="stop"))
    responder.emit(Failed(1, "CANCELLED: late"))
    outbox.close.assert_called_once_with(7, error)
