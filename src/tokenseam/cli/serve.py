"""`tokenseam serve`: a model behind OpenAI's API."""

import json
from dataclasses import dataclass, replace
from typing import Annotated

from typer import Option

from tokenseam.cli.options import Model, expand_groups
from tokenseam.cli.terminal import notify
from tokenseam.errors import TokenseamError
from tokenseam.model_options import ModelOptions


@dataclass(frozen=True, kw_only=True)
class _ServedModel(ModelOptions):
    """MODEL is optional, since --model can name it as in vLLM."""

    model: Model = ""


@expand_groups
def serve(
    loading: _ServedModel,
    named_model: Annotated[str, Option("--model", metavar="MODEL", help="The same as MODEL.", show_default=False)] = "",
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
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
) -> None:
    """Serve a model through OpenAI's API, with a playground page."""
    if bool(loading.model) == bool(named_model):
        raise TokenseamError("name the model once: as MODEL, or with --model")
    if any(not key or key != key.strip() for key in api_key or ()):
        raise TokenseamError("--api-key is empty or has spaces around it: give the key alone")
    origins = [origin for value in allowed_origins or () for origin in _origins(value)]

    from tokenseam.pipeline import load_pipeline
    from tokenseam.server.listening import bind, create_server, drain_on_signals, url_of
    from tokenseam.server.service import ServerSettings

    model = loading.model or named_model
    settings = ServerSettings(model_names=served_model_name or [model], api_keys=api_key or (), allowed_origins=origins)
    with bind(host, port) as listener:
        server = create_server(load_pipeline(**vars(replace(loading, model=model))), settings)
        drain_on_signals(server)
        listener.listen()
        access = "with an API key" if api_key else "with no API key"
        notify(f"serving {settings.model_names[0]} {access} at {url_of(listener)}")
        server.run([listener])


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
