"""llm-comply, an outside suite that checks replies against the published schemas."""

import json
import subprocess

import pytest

from tests.support import resources
from tests.support.agents import OFFLINE, TOOLS

pytestmark = pytest.mark.clients
NOT_PASSED = {
    # These want a 400 for a request with no `model`, which the gateway gives to its default model.
    **dict.fromkeys(("error-handling", "chat-error-handling", "compact-missing-model"), "failed"),
    # The suite runs these only for the names of OpenAI's and Anthropic's own models.
    **dict.fromkeys(("reasoning-summary", "chat-reasoning-summary"), "skipped"),
    "anth-thinking-display": "skipped",
}


@pytest.mark.parametrize("dialect", ["open-responses", "openai-chat", "anthropic"])
def test_replies_follow_the_published_schema(serve, dialect):
    gateway = serve({"model": resources.model("plain"), "mmproj": resources.model("mmproj")})
    command = [TOOLS / "comply/bin/llm-comply", "--json", "--format", dialect, "--model", "tiny"]
    command += ["--base-url", f"{gateway.url}/v1", "--api-key", "unused"]
    report = json.loads(subprocess.run(command, env=OFFLINE, capture_output=True).stdout)
    assert len(report["results"]) >= 9
    for result in report["results"]:
        assert result["status"] == NOT_PASSED.get(result["id"], "passed"), result
