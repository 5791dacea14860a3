import json
import re
import shutil
import subprocess

import pytest

from llama_gateway.telemetry.engine_metrics import label_and_join
from tests.support.running import config_of, wait_for


def test_series_count_what_was_served(serve):
    gateway = serve()
    timings = gateway.chat(model="tiny:thinking")["timings"]
    gateway.post(model="tiny", max_tokens="x")
    assert (
        gateway.metric("gateway_requests_total", model="tiny", mode="thinking", status="200") == 1
    )
    assert gateway.metric("gateway_requests_total", model="tiny", status="400") == 1
    for kind, key in {
        "prompt": "prompt_n",
        "generated": "predicted_n",
        "drafted": "draft_n",
        "accepted": "draft_n_accepted",
    }.items():
        assert gateway.metric("gateway_tokens_total", kind=kind) == timings[key]
    for name in ("queue_wait", "time_to_first_token", "time_per_output_token"):
        assert gateway.metric(f"gateway_{name}_seconds_count", model="tiny") == 1
    assert gateway.metric("gateway_request_duration_seconds_count") == 2
    assert (
        gateway.metric("gateway_engine_state", state="ready")
        == gateway.metric("gateway_engine_state")
        == 1
    )
    assert re.search(
        r'^llamacpp:n_tokens_max\{model="tiny"\} \d', gateway.http.get("/metrics").text, re.M
    )


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs Prometheus's promtool")
def test_promtool_accepts_the_gateways_series(gateway):
    gateway.chat()
    page = gateway.http.get("/metrics").text
    result = subprocess.run(
        ["promtool", "check", "metrics"], input=page, capture_output=True, text=True
    )
    assert all(line.startswith("llamacpp:") for line in result.stderr.splitlines()), result.stderr
    own = "".join(line for line in page.splitlines(keepends=True) if "llamacpp:" not in line)
    assert subprocess.run(["promtool", "check", "metrics"], input=own, text=True).returncode == 0


def test_children_share_one_heading_for_each_series():
    page = '# HELP a:b Text.\n# TYPE a:b counter\na:b 1\n# TYPE c gauge\nc{x="y"} 2\n'
    assert label_and_join({"one": page, 'tw"o': page}).decode().splitlines() == [
        "# HELP a:b Text.",
        "# TYPE a:b counter",
        'a:b{model="one"} 1',
        r'a:b{model="tw\"o"} 1',
        "# TYPE c gauge",
        'c{model="one",x="y"} 2',
        r'c{model="tw\"o",x="y"} 2',
    ]


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_no_client_text_or_key_in_labels_logs_or_admin(start, log_format):
    gateway = start(config_of(api_keys=["sesame"], log_format=log_format), key="sesame")
    gateway.chat("PRIVATE", model="PRIVATE", headers={"X-Request-Id": "first"})
    gateway.post("PRIVATE", model="tiny:PRIVATE")
    gateway.post("PRIVATE", response_format={"type": "PRIVATE"}, headers={"X-Request-Id": "last"})
    wait_for(lambda: "last /v1" in gateway.log)
    pages = [gateway.http.get(path).text for path in ("/metrics", "/admin/status")]
    rows = gateway.http.get("/admin/requests").json()["requests"]
    assert [row.pop("name") for row in rows] == ["", "tiny:PRIVATE", "PRIVATE"]
    assert "has no mode 'PRIVATE'" in rows[1].pop("message")
    pages.append(json.dumps(rows))
    assert not re.search("PRIVATE|sesame|tiny model", "".join([*pages, gateway.log]))
    (line,) = [line for line in gateway.log.splitlines() if "first /v1" in line]
    assert "200 tiny:instruct" in line
    if log_format == "json":
        assert json.loads(line)["tokens"]["generated"] == 6
