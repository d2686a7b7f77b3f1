"""The API page: FastAPI's Swagger UI, pointed at this server's own static files."""

import base64
import hashlib
import re

from fastapi import APIRouter
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import HTMLResponse

from service.dashboard.responses import CONTENT_SECURITY_POLICY

router = APIRouter(include_in_schema=False)


@router.get("/docs")
def reference_page() -> HTMLResponse:
    page = get_swagger_ui_html(
        openapi_url="/openapi.json",
        title="REST API · Prunery",
        swagger_js_url="/static/swagger-ui-bundle.js",
        swagger_css_url="/static/swagger-ui.css",
        swagger_favicon_url="/static/icon.svg",
        # Swagger UI's default is to have a public validator check the schema.
        swagger_ui_parameters={"validatorUrl": None},
    )
    html = bytes(page.body).decode().replace("</body>", '<script type="module" src="/static/docs.js"></script></body>')
    # FastAPI starts Swagger UI from an inline script, which the policy allows by its hash.
    hashes = " ".join(map(_script_hash, re.findall(r"<script>(.*?)</script>", html, re.DOTALL)))
    policy = f"{CONTENT_SECURITY_POLICY}; script-src 'self' {hashes}"
    return HTMLResponse(html, headers={"Content-Security-Policy": policy, "Cache-Control": "no-store"})


def _script_hash(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
