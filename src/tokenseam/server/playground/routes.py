"""The playground's routes. They are private, so /openapi.json leaves them out."""

from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse
from pydantic import Field

from tokenseam.server.body import BoundedRoute
from tokenseam.server.schema import Object, StrictFields
from tokenseam.text.watch.word_file import parse_words

MAX_BAN_CHARACTERS = 200_000

_FOLDER = Path(__file__).parent
_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}

FILES = {
    "/" if file.name == "index.html" else f"/playground/{file.name}": file
    for file in _FOLDER.iterdir()
    if file.suffix in _MEDIA_TYPES
}
"""The page's files by their paths, which need no key. Each has a route of its own, so no request can reach another."""

router = APIRouter(route_class=BoundedRoute, include_in_schema=False)


class BanText(StrictFields):
    text: str = Field(max_length=MAX_BAN_CHARACTERS)


@router.post("/playground/bans")
def _read_bans(request: BanText) -> Object:
    """Reads the page's list of banned words as a word file is read, so that the two cannot differ."""
    return parse_words(request.text, "Banned words")._asdict()


async def _send_file(request: Request) -> Response:
    file = FILES[request.scope["path"]]
    return FileResponse(file, headers=_HEADERS, media_type=_MEDIA_TYPES[file.suffix])


for _path in FILES:
    router.add_api_route(_path, _send_file, methods=["GET", "HEAD"])
