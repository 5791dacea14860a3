"""The Dockerfile, built with buildah on a Debian base that stands in for llama.cpp's own image."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import resources
from tests.support.chats import filler
from tests.support.running import GREETING, user

pytestmark = [pytest.mark.image, pytest.mark.timeout(1200)]
PROJECT = Path(__file__).parents[2]
BASE = PROJECT / ".tools/debian"
IN_THE_CONTAINER = """
llama-gateway serve & gateway=$!
curl -fsS --retry 60 --retry-delay 1 --retry-all-errors http://127.0.0.1:8080/ready
curl -fsS http://127.0.0.1:8080/v1/chat/completions -H "X-Api-Key: sesame" -d @/config/chat.json
kill $gateway; wait $gateway
echo "user $(id -u)"; llama-gateway cache list --json
"""


def test_image_serves_saves_and_stops(tmp_path):
    store = ["--root", tmp_path / "store", "--runroot", tmp_path / "run", "--storage-driver=vfs"]
    env = os.environ | {"BUILDAH_ISOLATION": "chroot", "BUILDAH_FORMAT": "docker"}

    def buildah(*words, before=()):
        command = [*before, "buildah", *store, *words]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-3000:]
        return done.stdout.strip()

    base = buildah("from", "scratch")
    buildah("add", base, BASE, "/")
    buildah("add", base, resources.engine(), "/app/")
    # So that pip in the image trusts whatever pip on this machine trusts.
    buildah("add", base, "/etc/ssl/certs/ca-certificates.crt", "/etc/host-certificates.crt")
    buildah(
        "config", "--env=PIP_CERT=/etc/host-certificates.crt", "--env=PATH=/usr/sbin:/usr/bin", base
    )
    buildah("commit", "--rm", base, "localhost/engine")
    buildah("build", "--pull-never", "--from=localhost/engine", "--tag=gateway", PROJECT)

    (config := tmp_path / "config").mkdir(mode=0o755)
    shutil.copy(resources.model("mtp"), config / "tiny.gguf")
    (config / "c.yaml").write_text("models: {tiny: {model: tiny.gguf, args: -t 1}}")
    (config / "chat.json").write_text(json.dumps({"messages": user(filler("one", 1500))}))
    container = buildah("from", "--pull-never", "localhost/gateway")
    variables = ["--env=LLAMA_GATEWAY_CONFIG=/config/c.yaml", "--env=LLAMA_GATEWAY_API_KEYS=sesame"]
    run = ["run", f"--volume={config}:/config:ro", *variables, container]
    loopback_only = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "--"]
    said = buildah(*run, "--", "sh", "-ec", IN_THE_CONTAINER, before=loopback_only)
    shutil.rmtree(tmp_path / "store")
    assert GREETING in said
    (saved,) = json.loads(said.partition("user 10001")[2])["entries"]
    assert saved["tokens"] > 1400
