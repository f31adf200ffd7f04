from tests.compat.run import check_without_a_device
from tests.support.runtime import runtime_python


def test_vllms_internals_arguments_and_renderer_are_as_we_expect():
    assert "the backend can use vLLM" in check_without_a_device(runtime_python())
