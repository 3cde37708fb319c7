import json
import subprocess

SERVICE = "vllm.grpc.engine.VllmEngine"


def test_grpcurl_lists_and_calls_the_service_on_the_http_port(server):
    def grpcurl(*arguments, data="{}"):
        command = ["grpcurl", "-plaintext", "-d", data, f"127.0.0.1:{server.port}", *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout

    assert {SERVICE, "grpc.health.v1.Health"} <= set(grpcurl("list").split())
    assert f"{SERVICE}.Generate" in grpcurl("list", SERVICE).split()
    assert json.loads(grpcurl("grpc.health.v1.Health/Check")) == {"status": "SERVING"}
    request = {"text": "Hello", "sampling_params": {"max_tokens": 3, "ignore_eos": True}}
    reply = json.loads(grpcurl(f"{SERVICE}/Generate", data=json.dumps(request)))["complete"]
    assert (len(reply["output_ids"]), reply["finish_reason"]) == (3, "length")
