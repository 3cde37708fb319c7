"""/docs, /redoc and /openapi.json, by FastAPI."""

import warnings
from collections.abc import Callable, Iterable
from importlib.metadata import version
from inspect import Parameter, Signature
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.warnings import UnsupportedFieldAttributeWarning

from app.http.routing import Route

# FastAPI gives a body an alias, which pydantic objects to when it builds a deferred model.
warnings.filterwarnings("ignore", category=UnsupportedFieldAttributeWarning)


class ErrorInfo(BaseModel):
    message: str
    type: str
    param: str | None
    code: int


class ErrorResponse(BaseModel):
    error: ErrorInfo


def describe(routes: Iterable[Route]) -> FastAPI:
    app = FastAPI(title="inference-sim", summary="A GPU-free stand-in for vLLM.", version=version("inference-sim"))
    for route in routes:
        app.add_api_route(
            route.path,
            _signature_of(route),
            methods=[route.method],
            name=route.handler.__name__,
            description=route.handler.__doc__,
            responses={"4XX": {"model": ErrorResponse, "description": "Refused"}},
        )
    app.openapi()  # built here, off the event loop, and kept
    return app


def _signature_of(route: Route) -> Callable[..., None]:
    """FastAPI learns of a body from a function's signature."""

    def endpoint() -> None: ...

    described: Any = endpoint
    body = [Parameter("body", Parameter.KEYWORD_ONLY, annotation=route.body)] if route.body else []
    described.__signature__ = Signature(body)
    return endpoint
