"""The routes, their specification, and the key that guards them."""

import hmac
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic.json_schema import models_json_schema
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from tpinfer.protocol.errors import ApiError
from tpinfer.protocol.requests import Body, ChatCompletionRequest, CompletionRequest
from tpinfer.server.exchange import Exchange, error_response
from tpinfer.server.service import Service

#: For probes and scrapers, which have no key.
OPEN_ROUTES = ("/health", "/metrics")
ERROR_FIELDS = {"message": "string", "type": "string", "param": ["string", "null"], "code": ["string", "null"]}


def create_app(service: Service) -> ASGIApp:
    app = FastAPI(
        title="tpinfer", version=version("tpinfer"), docs_url=None, redoc_url=None, responses=_error_responses()
    )

    @app.post("/v1/chat/completions", openapi_extra=_taking(ChatCompletionRequest))
    async def chat_completions() -> Response:
        return Exchange(service, ChatCompletionRequest)

    @app.post("/v1/completions", openapi_extra=_taking(CompletionRequest))
    async def completions() -> Response:
        return Exchange(service, CompletionRequest)

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [_card(service, name) for name in service.preparer.names]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        service.preparer.check_model(name or "?")
        return JSONResponse(_card(service, name))

    @app.get("/health", response_class=Response)
    async def health() -> Response:
        trouble = service.trouble()
        if trouble:
            raise ApiError(503, trouble)
        return Response()

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(ApiError)
    async def refused(_: Request, error: ApiError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def no_such_route(_: Request, error: HTTPException) -> Response:
        body = ApiError(error.status_code, f"{error.detail}.").body()
        return JSONResponse(body, error.status_code, error.headers)

    _add_shapes(app)
    return _guarded(app, service.options.keys)


def _card(service: Service, name: str) -> dict[str, Any]:
    facts = {"created": service.started_at, "owned_by": "tpinfer", "max_model_len": service.preparer.context}
    return {"id": name, "object": "model", **facts}


def _guarded(app: ASGIApp, keys: Sequence[str]) -> ASGIApp:
    def is_allowed(scope: Scope) -> bool:
        scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
        matches = [hmac.compare_digest(given.strip().encode("latin-1"), key.encode()) for key in keys]
        return scope["path"] in OPEN_ROUTES or (scheme.lower() == "bearer" and any(matches))

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        refusal = ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")
        await (app if is_allowed(scope) else error_response(refusal))(scope, receive, send)

    return guarded if keys else app


# The specification. An exchange reads its own body, so FastAPI has to be told of the shapes.


def _taking(shape: type[Body]) -> dict[str, Any]:
    body = {"application/json": {"schema": {"$ref": f"#/components/schemas/{shape.__name__}"}}}
    answer = {"application/json": {"schema": {"type": "object"}}, "text/event-stream": {}}
    return {"requestBody": {"required": True, "content": body}, "responses": {"200": {"content": answer}}}


def _error_responses() -> dict[int | str, dict[str, Any]]:
    properties = {name: {"type": kind} for name, kind in ERROR_FIELDS.items()}
    error = {"type": "object", "properties": properties, "required": list(properties)}
    schema = {"type": "object", "properties": {"error": error}, "required": ["error"]}
    return {status: {"content": {"application/json": {"schema": schema}}} for status in ("4XX", "5XX")}


def _add_shapes(app: FastAPI) -> None:
    routes_only = app.openapi

    def specification() -> dict[str, Any]:
        shapes: list[type[Body]] = [ChatCompletionRequest, CompletionRequest]
        _, schemas = models_json_schema(
            [(shape, "validation") for shape in shapes], ref_template="#/components/schemas/{model}"
        )
        return routes_only() | {"components": {"schemas": schemas["$defs"]}}

    app.openapi = specification  # type: ignore[method-assign]
