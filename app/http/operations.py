"""Probes, metrics and cache control."""

from app.errors import RequestError
from app.http.routing import Call, Response, Routes, json_response
from metrics.exposition import CONTENT_TYPE
from metrics.process import ProcessMetrics

VLLM_VERSION = "0.35.0"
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
    """200 once the server takes requests."""
    return Response()


@routes.get("/version")
async def version(call: Call) -> Response:
    """The version of vLLM that is simulated."""
    return json_response({"version": VLLM_VERSION})


@routes.get("/metrics")
async def metrics(call: Call) -> Response:
    """vLLM's Prometheus metrics."""
    return Response(call.simulator.render_metrics().encode() + _process_metrics.render(), 200, CONTENT_TYPE.encode())


@routes.post("/reset_prefix_cache")
async def reset_prefix_cache(call: Call) -> Response:
    """Forget every cached block. Fails while requests run, unless `?reset_running_requests=true` preempts them."""
    success = call.simulator.reset_prefix_cache(preempt_running=query_switch(call, "reset_running_requests"))
    return json_response({"success": success})


def query_switch(call: Call, name: str) -> bool:
    value = (call.query(name) or ["false"])[-1].lower()
    if value not in ("true", "1", "yes", "on", "false", "0", "no", "off"):
        raise RequestError.of_status(400, f"{name} must be true or false.", f"query.{name}")
    return value in ("true", "1", "yes", "on")
