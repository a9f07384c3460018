"""`tokenseam serve`: a model behind OpenAI's and Anthropic's APIs."""

import json
import logging
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from typer import Option

from tokenseam.cli.options import Model, expand_groups
from tokenseam.cli.terminal import notify
from tokenseam.errors import TokenseamError
from tokenseam.model_options import ModelOptions


@dataclass(frozen=True, kw_only=True)
class _ServedModel(ModelOptions):
    """MODEL is optional, since --model can name it as in vLLM."""

    model: Model = ""


def _default(metavar: str, meaning: str) -> Any:
    return Option(metavar=metavar, help=meaning, rich_help_panel="Defaults of requests")


@expand_groups
def serve(
    loading: _ServedModel,
    named_model: Annotated[str, Option("--model", metavar="MODEL", help="The same as MODEL.", show_default=False)] = "",
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="PORT", min=0, max=65535, help="0 picks a free one.")] = 8000,
    served_model_name: Annotated[
        list[str] | None, Option(metavar="NAME", help="What requests call the model. Repeatable.", show_default="MODEL")
    ] = None,
    api_key: Annotated[
        list[str] | None,
        Option(metavar="KEY", envvar=["TOKENSEAM_API_KEY", "VLLM_API_KEY"], help="Require this key. Repeatable."),
    ] = None,
    allowed_origins: Annotated[
        list[str] | None,
        Option(metavar="ORIGINS", help="Web origins that may call the server: a JSON list, or separated by commas."),
    ] = None,
    ssl_certfile: Annotated[str | None, Option(metavar="FILE", help="Serve HTTPS with this certificate.")] = None,
    ssl_keyfile: Annotated[str | None, Option(metavar="FILE", help="The certificate's private key.")] = None,
    generation_config: Annotated[str, _default("FROM", "Sampling: auto is the model's, and vllm is neutral.")] = "auto",
    override_generation_config: Annotated[
        str | None, _default("JSON", "Sampling options, and max_new_tokens as a cap on outputs.")
    ] = None,
    default_chat_template_kwargs: Annotated[str | None, _default("JSON", "Variables of the chat template.")] = None,
    log_level: Annotated[
        Literal["debug", "info", "warning", "error", "critical"],
        Option(metavar="LEVEL", case_sensitive=False, help="debug, info, warning or error. info logs each request."),
    ] = "info",
    # `ServeCommand` has turned the file into flags by now.
    config: Annotated[str | None, Option(metavar="FILE", help="Flags in YAML. The command line wins.")] = None,
) -> None:
    """Serve a model through OpenAI's and Anthropic's APIs, with a playground page."""
    if bool(loading.model) == bool(named_model):
        raise TokenseamError("name the model once: as MODEL, or with --model")
    if any(not key or key != key.strip() for key in api_key or ()):
        raise TokenseamError("--api-key is empty or has spaces around it: give the key alone")
    if ssl_keyfile is not None and ssl_certfile is None:
        raise TokenseamError("--ssl-keyfile needs --ssl-certfile: give the certificate too")
    if generation_config not in ("auto", "vllm"):
        raise TokenseamError(
            "--generation-config takes auto or vllm: give other values as --override-generation-config"
        )
    origins = [origin for value in allowed_origins or () for origin in _origins(value)]
    overrides = _json_object("--override-generation-config", override_generation_config)
    variables = _json_object("--default-chat-template-kwargs", default_chat_template_kwargs)

    from tokenseam.defaults import read_overrides
    from tokenseam.pipeline import load_pipeline
    from tokenseam.server.listening import TlsFiles, bind, create_server, drain_on_signals, url_of
    from tokenseam.server.service import ServerSettings

    model = loading.model or named_model
    defaults, penalties, cap = read_overrides(overrides, "--override-generation-config")
    settings = ServerSettings(
        model_names=served_model_name or [model],
        api_keys=api_key or (),
        allowed_origins=origins,
        max_output_tokens=cap,
        default_penalties=penalties,
        template_kwargs=variables,
    )
    if tls := None if ssl_certfile is None else TlsFiles(ssl_certfile, ssl_keyfile):
        tls.check()
    with bind(host, port) as listener:
        logging.getLogger("tokenseam").setLevel(log_level.upper())
        logging.getLogger("uvicorn").setLevel(max(logging.getLogger("tokenseam").level, logging.WARNING))
        pipeline = load_pipeline(**vars(replace(loading, model=model)))
        defaults = pipeline.defaults | defaults if generation_config == "auto" else defaults
        server = create_server(replace(pipeline, defaults=defaults), settings, tls)
        drain_on_signals(server)
        listener.listen()
        access = "with an API key" if api_key else "with no API key"
        notify(f"serving {settings.model_names[0]} {access} at {url_of(listener, 'https' if tls else 'http')}")
        server.run([listener])


def _json_object(flag: str, text: str | None) -> dict[str, Any]:
    advice = """give an object in single quotes, such as '{"name": true}'"""
    try:
        value = {} if text is None else json.loads(text)
    except ValueError as error:
        raise TokenseamError(f"{flag} is not JSON ({error}): {advice}") from error
    if not isinstance(value, dict):
        raise TokenseamError(f"{flag} is not a JSON object: {advice}")
    return value


def _origins(value: str) -> list[str]:
    try:
        given = json.loads(value) if value.lstrip().startswith("[") else value.split(",")
    except ValueError as error:
        raise TokenseamError(
            f"--allowed-origins is not a JSON list ({error}): put each origin in double quotes"
        ) from error
    # A browser sends its origin in lower case and without a final slash.
    origins = [str(origin).strip().rstrip("/").lower() for origin in given]
    for origin in origins:
        if origin != "*" and ("://" not in origin or origin.count("/") != 2):
            raise TokenseamError(
                f"--allowed-origins holds {origin!r}: give * or an origin such as http://localhost:3000"
            )
    return origins
