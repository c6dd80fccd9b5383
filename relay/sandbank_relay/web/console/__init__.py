"""`/console`: the files beside this one. They hold no data, so anyone may fetch them."""

from functools import cache
from pathlib import Path

from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


@cache
def _files() -> dict[str, tuple[bytes, str]]:
    folder = Path(__file__).parent
    return {
        path.relative_to(folder).as_posix(): (path.read_bytes(), _TYPES[path.suffix])
        for path in folder.rglob("*")
        if path.suffix in _TYPES
    }


async def _serve(request: Request) -> Response:
    name = request.path_params.get("name", "index.html")
    if not name:  # Relative, like every address in the page, so that a proxy may add a prefix.
        return RedirectResponse("../console")
    if name not in _files():
        return PlainTextResponse("Not Found", 404)
    content, media_type = _files()[name]
    return Response(content, headers=_HEADERS, media_type=media_type)


ROUTES = [Route("/console", _serve), Route("/console/{name:path}", _serve)]
