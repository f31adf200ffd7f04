"""A caller's trace context reaches vLLM's spans, as a collector on loopback receives them."""

import secrets
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from opentelemetry.sdk.trace import TracerProvider

from tests.gateway.process import Gateway
from tests.support.server import Server, tiny
from tests.support.waiting import eventually, wait_until
from triton_vllm_client import Client

pytestmark = pytest.mark.extended

TOKENS = 7


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        for resource in request.resource_spans:
            for scope in resource.scope_spans:
                self.spans += scope.spans
        return trace_service_pb2.ExportTraceServiceResponse()

    def child_of(self, traceparent):
        _, trace, parent, _ = traceparent.split("-")
        for span in self.spans:
            if (span.trace_id.hex(), span.parent_span_id.hex()) == (trace, parent):
                return span
        return None


@pytest.fixture(scope="module")
def collector():
    service, listener = Collector(), grpc.server(ThreadPoolExecutor(2))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(service, listener)
    service.url = f"http://127.0.0.1:{listener.add_insecure_port('127.0.0.1:0')}"
    listener.start()
    yield service
    listener.stop(None).wait()


@pytest.fixture(scope="module")
def server(collector):
    model = tiny(otlp_traces_endpoint=collector.url)
    with Server({"vllm_model": model}, env={"OTEL_BSP_SCHEDULE_DELAY": "100"}) as started:
        yield started


@pytest.fixture(scope="module")
def gateway(server):
    with Gateway(server.grpc) as started:
        yield started


def new_traceparent():
    return f"00-{secrets.token_hex(16)}-{secrets.token_hex(8)}-01"


def assert_is_the_engines(span):
    attributes = {each.key: each.value for each in span.attributes}
    assert span.name == "llm_request"
    assert attributes["gen_ai.usage.completion_tokens"].int_value == TOKENS


async def test_the_sdks_trace_argument(server, collector):
    trace = {"traceparent": new_traceparent(), "tracestate": "team=serving"}
    async with Client(server.grpc) as client:
        await client.generate("Hello", max_tokens=TOKENS, trace=trace)

    span = await eventually(lambda: collector.child_of(trace["traceparent"]), "vLLM's span")
    assert_is_the_engines(span)
    assert span.trace_state == "team=serving"


async def test_the_sdk_takes_the_callers_current_span(server, collector):
    async with Client(server.grpc) as client:
        with TracerProvider().get_tracer("caller").start_as_current_span("job") as own:
            await client.generate("Hello", max_tokens=TOKENS)

    ids = own.get_span_context()
    traceparent = f"00-{ids.trace_id:032x}-{ids.span_id:016x}-01"
    assert_is_the_engines(await eventually(lambda: collector.child_of(traceparent), "vLLM's span"))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/generate", {"prompt": "Hello"}),
        ("/v1/completions", {"model": "vllm_model", "prompt": "Hello"}),
        (
            "/v1/chat/completions",
            {"model": "vllm_model", "messages": [{"role": "user", "content": "Hello"}]},
        ),
    ],
)
def test_the_gateways_traceparent_header(gateway, collector, path, body, stream):
    headers = {"traceparent": new_traceparent()}
    request = body | {"max_tokens": TOKENS, "stream": stream}
    httpx.post(gateway.url + path, json=request, headers=headers, timeout=120).raise_for_status()

    span = wait_until(lambda: collector.child_of(headers["traceparent"]), "vLLM's span")
    assert_is_the_engines(span)
