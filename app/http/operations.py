"""Probes, metrics and discovery."""

from app.errors import RequestError
from app.http.routing import Call, Response, Routes, json_response
from app.reporting import VLLM_VERSION
from metrics.exposition import CONTENT_TYPE
from metrics.process import ProcessMetrics

UNCOUNTED_PATHS = frozenset({"/metrics", "/health", "/health/ready", "/ping", "/version"})

routes = Routes()
_process_metrics = ProcessMetrics()


@routes.get("/health")
@routes.get("/ping")
@routes.post("/ping")
async def health(call: Call) -> Response:
    """200 while the server is up."""
    return Response()


@routes.get("/health/ready")
async def ready(call: Call) -> Response:
    """503 until `--startup-duration` has passed, then 200."""
    if not call.simulator.control.is_ready:
        raise RequestError.of_status(503, "The model is still loading.")
    return Response()


@routes.get("/version")
async def version(call: Call) -> Response:
    """The version of vLLM that is simulated."""
    return json_response({"version": VLLM_VERSION})


@routes.get("/metrics")
async def metrics(call: Call) -> Response:
    """vLLM's Prometheus metrics."""
    text = call.simulator.reporting.render(call.simulator.settings)
    return Response(text.encode() + _process_metrics.render(), 200, CONTENT_TYPE.encode())


@routes.get("/query")
async def query_engines(call: Call) -> Response:
    """Each rank's engine id, as Mooncake's bootstrap server lists them."""
    return json_response({str(rank): {"engine_id": peer.engine_id} for rank, peer in call.simulator.ranks.items()})
