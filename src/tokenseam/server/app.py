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
from tokenseam.server import metrics, schema_warnings
from tokenseam.server.body import BoundedRoute
from tokenseam.server.conversation import encode_conversation
from tokenseam.server.errors import ApiError
from tokenseam.server.middleware import AuthMiddleware
from tokenseam.server.playground import routes as playground
from tokenseam.server.protocols import tokens
from tokenseam.server.protocols.completions.chat import ChatResponse
from tokenseam.server.protocols.completions.schema import ChatRequest, CompletionRequest
from tokenseam.server.protocols.completions.text import CompletionResponse
from tokenseam.server.protocols.errors import ErrorBody, answer_error
from tokenseam.server.protocols.messages.reply import MessageResponse
from tokenseam.server.protocols.messages.request import read_conversation
from tokenseam.server.protocols.messages.schema import CountRequest, MessagesRequest
from tokenseam.server.protocols.responses.reply import ItemsResponse
from tokenseam.server.protocols.responses.schema import ResponsesRequest
from tokenseam.server.protocols.responses.store import ResponseStore
from tokenseam.server.schema import Object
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
    api, others = (APIRouter(route_class=BoundedRoute, responses={"4XX": {"model": ErrorBody}}) for _ in range(2))
    _add_openai_routes(api, service)
    _add_responses_routes(api, service)
    _add_messages_routes(api, service)
    _add_token_routes(others, service)
    _add_status_routes(others, service)
    app.include_router(api, prefix="/v1")
    # As with llama-server, a client's base URL may lack /v1.
    app.include_router(api, include_in_schema=False)
    app.include_router(others)
    app.include_router(playground.router)
    for kind in (HTTPException, RequestValidationError, TokenseamError, Exception):
        app.add_exception_handler(kind, answer_error)
    app.add_middleware(schema_warnings.SchemaWarnings)
    app.add_middleware(AuthMiddleware, settings.api_keys, {"/health", *playground.FILES}, service.metrics)
    if settings.allowed_origins:
        # Added last so that it runs before the key check, since a browser's preflight request carries no key.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["X-Request-Id", schema_warnings.HEADER],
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

    @router.get("/models")
    async def list_models() -> Object:
        return {"object": "list", "data": [card(name) for name in service.names]}

    @router.get("/models/{name:path}")
    async def retrieve_model(name: str) -> Object:
        return card(service.model_name(name))

    @router.post("/completions")
    async def create_completion(request: CompletionRequest) -> Response:
        return CompletionResponse(service, request)

    @router.post("/chat/completions")
    async def create_chat_completion(request: ChatRequest) -> Response:
        return ChatResponse(service, request)


def _add_responses_routes(router: APIRouter, service: Service) -> None:
    store = ResponseStore()

    @router.post("/responses")
    async def create_response(request: ResponsesRequest) -> Response:
        return ItemsResponse(service, request, store)

    @router.get("/responses/{response_id}")
    async def retrieve_response(response_id: str, stream: bool = False) -> Response:
        if stream:
            raise ApiError("a stored response cannot be streamed again: leave stream out", "stream")
        return Response(store.response_json(response_id), media_type="application/json")

    @router.delete("/responses/{response_id}")
    async def delete_response(response_id: str) -> Object:
        store.delete(response_id)
        return {"id": response_id, "object": "response", "deleted": True}


def _add_messages_routes(router: APIRouter, service: Service) -> None:
    @router.post("/messages")
    async def create_message(request: MessagesRequest) -> Response:
        return MessageResponse(service, request)

    @router.post("/messages/count_tokens")
    async def count_tokens(request: CountRequest) -> Object:
        service.model_name(request.model)
        with service.admitted():
            _, ids = await asyncio.to_thread(lambda: encode_conversation(service, read_conversation(request)))
        return {"input_tokens": len(ids)}


def _add_token_routes(router: APIRouter, service: Service) -> None:
    @router.post("/tokenize")
    async def tokenize(request: tokens.TokenizeRequest) -> Object:
        service.model_name(request.model)
        with service.admitted():
            return await asyncio.to_thread(tokens.tokenize, service, request)

    @router.post("/detokenize")
    async def detokenize(request: tokens.DetokenizeRequest) -> Object:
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
