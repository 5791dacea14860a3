"""The shipped systemd, Compose, Prometheus and HAProxy files, read by the real programs."""

import json
import shutil
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from tests.support.running import (
    GREETING,
    Server,
    config_of,
    environment,
    events_of,
    free_port,
    run_command,
    text_of,
    wait_for,
)

pytestmark = pytest.mark.deploy
ROOT = Path(__file__).parents[2]


def launch(folder, port, health, *command, **variables):
    server = Server(
        list(map(str, command)), environment(folder, **variables), folder / "peer.log", folder
    )
    server.http.base_url = f"http://127.0.0.1:{port}"

    def is_up():
        assert server.process.poll() is None, server.log
        with suppress(httpx.TransportError):
            return server.http.get(health).is_success

    wait_for(is_up)
    return server


def test_unit_passes_systemd_analyze(tmp_path):
    (config := tmp_path / "my 100% $config.yaml").write_text(
        json.dumps(config_of(shutdown_grace=45))
    )
    result = run_command(
        tmp_path,
        "service",
        "--install",
        "--config",
        config,
        LLAMA_GATEWAY_API_KEYS="sesame",
        HF_TOKEN="sesame",
        https_proxy="http://me:sesame@proxy.example:3128",
        HTTP_PROXY="http://proxy.example:3128",
        HF_HUB_OFFLINE=1,
        GGML_VK_VISIBLE_DEVICES=1,
    )
    unit = tmp_path / "config/systemd/user/llama-gateway.service"
    assert "systemctl --user enable" in result.stdout and "service.env" in result.stderr
    env = environment(tmp_path, XDG_RUNTIME_DIR=tmp_path)
    verdict = subprocess.run(
        ["systemd-analyze", "--user", "verify", unit], env=env, capture_output=True, text=True
    )
    assert (verdict.returncode, verdict.stdout + verdict.stderr) == (0, "")
    assert {
        "Restart=on-failure",
        "KillMode=mixed",
        "TimeoutStopSec=105",
        "LimitNOFILE=65536",
        'Environment="HTTP_PROXY=http://proxy.example:3128"',
        'Environment="HF_HUB_OFFLINE=1"',
        'Environment="GGML_VK_VISIBLE_DEVICES=1"',
    } <= set(unit.read_text().split("\n"))
    assert "sesame" not in unit.read_text()


@pytest.mark.parametrize(
    ("profiles", "services"),
    [("gpu", {"gateway"}), ("cpu,monitoring", {"gateway-cpu", "prometheus", "grafana"})],
)
def test_compose_file(tmp_path, profiles, services):
    def read(**variables):
        command = [
            ROOT / ".tools/compose/bin/docker-compose",
            "--env-file",
            ".env.example",
            "config",
            "--format",
            "json",
        ]
        return subprocess.run(
            command,
            cwd=ROOT,
            env=environment(tmp_path, **variables),
            capture_output=True,
            text=True,
        )

    assert "set a key" in read().stderr
    found = json.loads(read(LLAMA_GATEWAY_API_KEY="sesame", COMPOSE_PROFILES=profiles).stdout)[
        "services"
    ]
    assert set(found) == services
    assert {port["host_ip"] for service in found.values() for port in service["ports"]} == {
        "127.0.0.1"
    }
    assert ("nvidia" in str(found)) == (profiles == "gpu")


def test_every_grafana_query_and_alert_works_on_a_real_scrape(start, tmp_path):
    gateway = start(config_of(api_keys=["sesame"]), key="sesame").ready()
    shutil.copytree(ROOT / "deploy/prometheus", folder := tmp_path / "prometheus")
    (folder / "key").write_text("sesame")
    text = (
        (folder / "prometheus.yml")
        .read_text()
        .replace("15s", "1s")
        .replace("/run/secrets/gateway_key", "key")
    )
    (folder / "prometheus.yml").write_text(
        text.replace("gateway:8080", gateway.url.removeprefix("http://"))
    )
    panels = json.loads((ROOT / "deploy/grafana/dashboards/llama-gateway.json").read_text())[
        "panels"
    ]
    queries = [
        t["expr"].replace("$__rate_interval", "1m") for panel in panels for t in panel["targets"]
    ]
    port = free_port()
    flags = [
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        f"--web.listen-address=127.0.0.1:{port}",
    ]
    with launch(folder, port, "/-/ready", "prometheus", *flags) as prometheus:

        def has_data(query):
            results = prometheus.http.get("/api/v1/query", params={"query": query}).json()["data"][
                "result"
            ]
            return results and all(result["value"][1] != "NaN" for result in results)

        wait_for(lambda: gateway.chat(model="tiny:thinking") and all(map(has_data, queries)))
        rules = prometheus.http.get("/api/v1/rules").json()["data"]["groups"][0]["rules"]
    assert {(rule["health"], rule["state"]) for rule in rules} == {("ok", "inactive")}


def test_haproxy_keeps_conversations_together_and_one_host_drains_under_load(
    start, tmp_path, background
):
    hosts = [start(config_of(api_keys=["sesame"]), key="sesame").ready() for _ in range(2)]
    port = free_port()
    addresses = {
        f"GPU{n}": host.url.removeprefix("http://") for n, host in enumerate(hosts, start=1)
    }
    command = ["haproxy", "-db", "-f", ROOT / "deploy/haproxy.cfg"]
    with launch(
        tmp_path, port, "/ready", *command, FRONT=f"127.0.0.1:{port}", **addresses
    ) as front:
        front.http.headers["Authorization"] = "Bearer sesame"

        def served():
            return [host.metric("gateway_requests_total", status="200") for host in hosts]

        headers = ["X-Conversation-Id", "X-Claude-Code-Session-Id", "session-id", "x-session-id"]
        for name in (*headers, "prompt_cache_key", "user"):
            used = set()
            for n in range(8):
                before, mark = served(), {name: f"c{n}"}
                for _ in range(2):
                    assert front.say(**{"headers": mark} if name in headers else mark) == GREETING
                used.add(tuple(now - then for now, then in zip(served(), before, strict=True)))
            assert used == {(0, 2), (2, 0)}, name
        with front.stream(
            "[loop]"
        ) as lines:  # It would never end, so it cannot have been buffered.
            assert text_of(events_of(next(lines) for _ in range(3))) == "tick tock "
        wait_for(lambda: not any(host.status()["running"] for host in hosts))

        done, answers = threading.Event(), []

        def keep_asking(n):
            while not done.is_set():
                with front.stream("[loop]" + "x" * 200, user=f"c{n}", max_tokens=40) as lines:
                    answers.append(text_of(events_of(lines)))

        clients = [background(keep_asking, n) for n in range(12)]
        try:
            wait_for(lambda: len(answers) > 12 and hosts[0].status()["running"])
            assert hosts[0].stop() == 0
            enough = len(answers) + 24
            wait_for(lambda: len(answers) > enough)
        finally:
            done.set()
        for client in clients:
            client.result()
    assert set(answers) == {"tick tock " * 20}
