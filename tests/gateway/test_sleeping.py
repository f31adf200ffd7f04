"""A model on demand, on the scripted engine inside real Triton."""

from tests.gateway.process import Gateway
from tests.support.scripted_engine import answer
from tests.support.server import Server, scripted


def test_only_a_request_wakes_a_model_and_it_waits_beyond_max_wait():
    model = scripted(on_demand=True, gib=1, load_seconds=1.5)
    with Server({"vllm_model": model}) as server, Gateway(server.grpc, "--max-wait=0.5") as gateway:

        def state_and_memory():
            figures = gateway.http.get("/stats").json()["models"]["vllm_model"]
            return figures["state"], figures["memory_bytes"]

        assert gateway.http.get("/health").status_code == 200
        assert gateway.http.get("/v1/models").json()["data"][0]["id"] == "vllm_model"
        # The controller's registration and heartbeats send this same status.
        assert gateway.json("/worker_get_status")["model_names"] == ["vllm_model"]
        assert gateway.json("/model_details")["context_length"]
        assert state_and_memory() == ("sleeping", 0)
        assert gateway.json("/generate", prompt="a")["text"] == answer("a", 16)
        assert state_and_memory() == ("serving", 1 << 30)
