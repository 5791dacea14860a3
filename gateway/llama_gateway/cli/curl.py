"""A curl command that talks to the gateway."""

import json
import shlex


def curl_line(url: str, model: str, authorization: str | None, **fields: object) -> str:
    """`authorization` is the key as the shell should read it, inside double quotes."""
    body = {"model": model, "messages": [{"role": "user", "content": "Say hello."}], **fields}
    header = f' -H "Authorization: Bearer {authorization}"' if authorization else ""
    streaming = " -N" if fields.get("stream") else ""
    return f"curl{streaming} {url}/v1/chat/completions{header} -d {shlex.quote(json.dumps(body))}"
