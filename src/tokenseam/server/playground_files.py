"""Serves the playground's files. They are named one by one, so no request can reach another."""

from pathlib import Path

from fastapi import Request, Response
from fastapi.responses import FileResponse

FILES = {
    "/": ("index.html", "text/html"),
    "/playground/playground.js": ("playground.js", "text/javascript"),
    "/playground/playground.css": ("playground.css", "text/css"),
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


async def page_file(request: Request) -> Response:
    name, media_type = FILES[request.scope["path"]]
    return FileResponse(Path(__file__).with_name("playground") / name, headers=_HEADERS, media_type=media_type)
