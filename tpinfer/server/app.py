"""The routes, and their specification."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import ASGIApp

from tpinfer.protocol.errors import ApiError
from tpinfer.protocol.requests import ChatCompletionRequest, CompletionRequest, Shape
from tpinfer.protocol.responses import NOT_STORED, ResponsesRequest
from tpinfer.protocol.tasks import DetokenizeRequest, FindRequest, TimelineRequest, TokenizeRequest
from tpinfer.server.completion import Completion, Tokenization
from tpinfer.server.exchange import Exchange, error_response
from tpinfer.server.file_routes import file_routes
from tpinfer.server.guards import guarded
from tpinfer.server.service import Service
from tpinfer.server.tasks import RecordingTask

#: The routes that take JSON, each with its body and what answers it.
POSTS: dict[str, tuple[type[Shape], type[Exchange[Any]]]] = {
    "/v1/chat/completions": (ChatCompletionRequest, Completion),
    "/v1/completions": (CompletionRequest, Completion),
    "/v1/responses": (ResponsesRequest, Completion),
    "/v1/find": (FindRequest, RecordingTask),
    "/v1/timeline": (TimelineRequest, RecordingTask),
    "/tokenize": (TokenizeRequest, Tokenization),
    "/detokenize": (DetokenizeRequest, Tokenization),
}
PAGE_FOLDER = Path(__file__).with_name("page")
PAGE_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
#: The browser then loads nothing from elsewhere, whatever an answer holds, and lets no other site frame the page.
PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; "
    "media-src blob:; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}
ERROR_FIELDS = {"message": "string", "type": "string", "param": ["string", "null"], "code": ["string", "null"]}


def create_app(service: Service) -> ASGIApp:
    app = FastAPI(
        title="tpinfer", version=version("tpinfer"), docs_url=None, redoc_url=None, responses=_error_responses()
    )

    for route, (shape, exchange) in POSTS.items():
        _add_post(app, route, shape, exchange, service)
    app.include_router(file_routes(service))
    _add_page(app)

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

    @app.exception_handler(RequestValidationError)
    async def bad_query(_: Request, error: RequestValidationError) -> Response:
        problem = error.errors()[0]
        return error_response(ApiError(400, f"{problem['loc'][-1]}: {problem['msg']}.", str(problem["loc"][-1])))

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail.rstrip('.')}."
        if error.status_code == 404:
            routes = f"The routes are {', '.join(POSTS)}, /v1/files and /v1/models. A client's base URL ends in /v1."
            message += f" {NOT_STORED if request.url.path.startswith('/v1/responses/') else routes}"
        return JSONResponse(ApiError(error.status_code, message).body(), error.status_code, error.headers)

    _add_shapes(app)
    return guarded(app, service.options)


def _add_post(app: FastAPI, route: str, shape: type[Shape], exchange: type[Exchange[Any]], service: Service) -> None:
    async def answer() -> Response:
        return exchange(service, shape)

    app.post(route, name=route.removeprefix("/v1").strip("/").replace("/", "_"), openapi_extra=_taking(shape))(answer)


def _add_page(app: FastAPI) -> None:
    files = {path.name: path.read_bytes() for path in PAGE_FOLDER.iterdir() if path.suffix in PAGE_TYPES}

    @app.get("/page/{name}", include_in_schema=False)
    async def page_file(name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        return Response(files[name], media_type=PAGE_TYPES[Path(name).suffix], headers=PAGE_HEADERS)

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return await page_file("index.html")


def _card(service: Service, name: str) -> dict[str, Any]:
    preparer = service.preparer
    facts = {"created": service.started_at, "owned_by": "tpinfer", "max_model_len": preparer.context}
    capabilities = {
        "video": preparer.prompter.takes_video,
        "speech": bool(preparer.setup.model_options.speech_model),
        "thinking": preparer.prompter.think_ids is not None,
    }
    return {"id": name, "object": "model", **facts, "capabilities": capabilities}


# The specification. An exchange reads its own body, so FastAPI has to be told of the shapes.


def _taking(shape: type[Shape]) -> dict[str, Any]:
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
        _, schemas = models_json_schema(
            [(shape, "validation") for shape, _ in POSTS.values()], ref_template="#/components/schemas/{model}"
        )
        return routes_only() | {"components": {"schemas": schemas["$defs"]}}

    app.openapi = specification  # type: ignore[method-assign]
