"""The server's routes and middleware."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import APIRouter, FastAPI, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

from tokenseam.errors import TokenseamError
from tokenseam.pipeline import Pipeline
from tokenseam.server import metrics, tokens
from tokenseam.server.body import BoundedRoute
from tokenseam.server.chat import ChatResponse
from tokenseam.server.completions import CompletionResponse
from tokenseam.server.errors import ApiError, ErrorBody, answer_error
from tokenseam.server.middleware import AuthMiddleware
from tokenseam.server.playground import routes as playground
from tokenseam.server.schema import ChatRequest, CompletionRequest, DetokenizeRequest, Object, TokenizeRequest
from tokenseam.server.service import ServerSettings, Service


def create_app(pipeline: Pipeline, settings: ServerSettings) -> FastAPI:
    service = Service(pipeline, settings)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        service.worker.start()
        try:
            yield
        finally:
            service.worker.stop()

    # FastAPI's documentation pages are off, since they load scripts from other sites.
    app = FastAPI(title="tokenseam", version=version("tokenseam"), docs_url=None, redoc_url=None, lifespan=lifespan)
    router = APIRouter(route_class=BoundedRoute, responses={"4XX": {"model": ErrorBody}})
    _add_openai_routes(router, service)
    _add_token_routes(router, service)
    _add_status_routes(router, service)
    app.include_router(router)
    app.include_router(playground.router)
    for kind in (HTTPException, RequestValidationError, TokenseamError, Exception):
        app.add_exception_handler(kind, answer_error)
    app.add_middleware(AuthMiddleware, settings.api_keys, {"/health", *playground.FILES}, service.metrics)
    if settings.allowed_origins:
        # Added last so that it runs before the key check, since a browser's preflight request carries no key.
        app.add_middleware(
            CORSMiddleware, allow_origins=settings.allowed_origins, allow_methods=["GET", "POST"], allow_headers=["*"]
        )
    return app


def _add_openai_routes(router: APIRouter, service: Service) -> None:
    pipeline, started = service.pipeline, int(time.time())

    def card(name: str) -> Object:
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "tokenseam",
            "max_model_len": pipeline.window,
        }

    @router.get("/v1/models")
    async def list_models() -> Object:
        return {"object": "list", "data": [card(name) for name in service.names]}

    @router.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Object:
        return card(service.model_name(name))

    @router.post("/v1/completions")
    async def create_completion(request: CompletionRequest) -> Response:
        return CompletionResponse(service, request)

    @router.post("/v1/chat/completions")
    async def create_chat_completion(request: ChatRequest) -> Response:
        return ChatResponse(service, request)


def _add_token_routes(router: APIRouter, service: Service) -> None:
    @router.post("/tokenize")
    async def tokenize(request: TokenizeRequest) -> Object:
        service.model_name(request.model)
        with service.admitted():
            return await asyncio.to_thread(tokens.tokenize, service.pipeline, request)

    @router.post("/detokenize")
    async def detokenize(request: DetokenizeRequest) -> Object:
        service.model_name(request.model)
        with service.admitted():
            return await asyncio.to_thread(tokens.detokenize, service.pipeline, request)

    @router.get("/tokenizer_info")
    async def tokenizer_info() -> Object:
        return tokens.tokenizer_info(service.pipeline)


def _add_status_routes(router: APIRouter, service: Service) -> None:
    @router.get("/health", response_class=Response)
    async def health() -> Response:
        if not service.worker.alive:
            raise ApiError("the engine has stopped: restart the server", status=503)
        return Response()

    @router.get("/metrics", response_class=Response)
    async def read_metrics() -> Response:
        text = service.metrics.render(service.worker.stats, service.worker.load)
        return Response(text, media_type=metrics.CONTENT_TYPE)
