"""Keys, origins, hosts and limits."""

import resource
import signal
import socket
import time
from contextlib import ExitStack

import orjson
import psutil
import pytest

from tests.support.running import CHAT, GREETING, Gateway, config_of, run_command, user, wait_for

OPEN = ["/", "/health", "/ready", "/dashboard/main.js"]
GUARDED = [
    *[
        ("GET", path)
        for path in (
            "/v1/models",
            "/v1/models/tiny",
            "/metrics",
            "/props",
            "/slots",
            "/admin/status",
            "/admin/requests",
            "/admin/models/tiny/logs",
        )
    ],
    *[
        ("POST", path)
        for path in (
            CHAT,
            "/completion",
            "/v1/messages",
            "/tokenize",
            "/embeddings",
            "/admin/explain",
            "/admin/models/tiny/load",
        )
    ],
]


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    limits = {"body": "10k", "json_depth": 8, "request_time": 1}
    config = config_of(
        api_keys=["user-key"],
        admin_keys=["admin-key"],
        allowed_origins=["https://mine.example"],
        limits=limits,
    )
    with Gateway(tmp_path_factory.mktemp("locked"), config, key="admin-key") as running:
        yield running.ready()


def status(gateway, method, path, key):
    return gateway.http.request(method, path, headers={"Authorization": key}).status_code


def test_key_guards_all_but_the_probes_and_the_dashboards_files(locked):
    assert {status(locked, "GET", path, "") for path in OPEN} == {200}
    for key in ("", "Bearer", "Bearer user-ke", "Basic user-key", "Bearer \xe9".encode("latin-1")):
        assert {status(locked, *route, key) for route in GUARDED} == {401}
    assert status(locked, "GET", "/dashboard/..%2froutes.py", "") == 404


def test_admin_routes_take_the_admin_keys(locked):
    for method, path in GUARDED:
        assert (status(locked, method, path, "bearer user-key") == 403) == path.startswith(
            "/admin/"
        )
    assert (
        locked.say()
        == locked.say(headers={"Authorization": "", "X-Api-Key": "user-key"})
        == GREETING
    )


def test_keys_and_tokens_are_shown_nowhere(locked):
    shown = run_command(locked.folder, "check", "--json", "--config", locked.file).stdout
    shown += run_command(
        locked.folder, "check", "--", "-hf", "a/b", "--api-key", "user-key", "-hft", "hub-key"
    ).stdout
    shown += (
        "".join(locked.http.get(path).text for method, path in GUARDED if method == "GET")
        + locked.log
    )
    assert "--ctx-size" in shown and not any(
        f"{owner}-key" in shown for owner in ("user", "admin", "hub")
    )


@pytest.mark.parametrize(
    "origin",
    ["https://evil.example", "null", "http://localhost:1", "https://mine.example.evil.example"],
)
def test_foreign_origin_is_refused(gateway, locked, origin):
    for server in (gateway, locked):
        for method in ("POST", "OPTIONS"):
            response = server.http.request(method, CHAT, headers={"Origin": origin})
            assert (response.status_code, "access-control-allow-origin" in response.headers) == (
                403,
                False,
            )


def test_listed_origin_and_the_dashboards_own_are_served(gateway, locked):
    asking = {
        "Origin": "https://mine.example",
        "Access-Control-Request-Headers": "authorization",
        "Authorization": "",
    }
    assert (
        locked.http.options(CHAT, headers=asking).headers["access-control-allow-headers"]
        == "authorization"
    )
    assert (
        locked.post(headers={"Origin": "https://mine.example"}).headers[
            "access-control-allow-origin"
        ]
        == "https://mine.example"
    )
    assert gateway.say(headers={"Origin": gateway.url}) == GREETING


@pytest.mark.parametrize(
    ("host", "expected"),
    [
        ("evil.example:8080", 403),
        ("127.0.0.1.evil.example", 403),
        ("localhost:1", 200),
        ("[::1]:1", 200),
    ],
)
def test_foreign_host_is_refused_only_without_a_key(gateway, locked, host, expected):
    headers = {"Host": host, "Origin": f"http://{host}"}
    assert gateway.http.get("/v1/models", headers=headers).status_code == expected
    assert locked.http.get("/v1/models", headers=headers).status_code == 200


def test_listed_host_is_served(start):
    gateway = start(config_of(allowed_hosts=["Box.lan"]))
    assert gateway.http.get("/health", headers={"Host": "box.lan:8080"}).status_code == 200


@pytest.mark.parametrize(
    "path",
    [
        "/slots/0?action=save",
        "/slots",
        "/props",
        "/tools",
        "/lora-adapters",
        "/cors-proxy",
        "/models/load",
    ],
)
def test_engines_other_routes_are_out_of_reach(gateway, path):
    assert gateway.http.post(path, json={"filename": "x.bin"}).status_code in (404, 405)


@pytest.mark.parametrize(
    ("body", "code", "limit"),
    [
        (b"x" * 20_000, 413, "limits.body"),
        ([b"x" * 6000] * 3, 413, "limits.body"),
        (b'{"a":' * 9 + b"1" + b"}" * 9, 400, "limits.json_depth"),
    ],
    ids=["declared", "chunked", "deep"],
)
def test_past_a_limit_the_error_names_it(locked, body, code, limit):
    response = locked.http.post(CHAT, content=body if isinstance(body, bytes) else iter(body))
    assert (response.status_code, limit in response.text) == (code, True)


def connect(gateway):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
    connection.settimeout(60)
    connection.connect(("127.0.0.1", gateway.http.base_url.port))
    return connection


@pytest.mark.parametrize(
    "sent",
    [
        "",
        "POST /tokenize HTTP/1.1\r\nHo",
        "POST /tokenize HTTP/1.1\r\nX-Api-Key: user-key\r\nContent-Length: 9\r\n\r\n{",
    ],
)
def test_request_that_never_arrives_is_ended(locked, sent):
    with connect(locked) as connection, connection.makefile("rb") as reply:
        connection.sendall(sent.encode())
        answer = reply.read()
    assert answer.startswith(b"HTTP/1.1 408") and b"limits.request_time" in answer


def test_slow_head_is_ended_on_a_connection_that_has_served(locked):
    with connect(locked) as connection, connection.makefile("rb") as reply:
        connection.sendall(b"GET /health HTTP/1.1\r\n\r\n")
        assert reply.readline().startswith(b"HTTP/1.1 200")
        connection.sendall(b"GET /health HTTP/1.1\r\nHo")
        assert b"HTTP/1.1 408" in reply.read()


def test_body_larger_than_a_sockets_buffer_arrives_whole(gateway):
    assert gateway.say(padding="x" * 9_000_000) == GREETING


def test_client_that_stops_reading_loses_its_slot(serve):
    gateway = serve({"context": 262144, "mtp": "off"}, limits={"reader_stall": 1})
    body = orjson.dumps(
        {"messages": user("[loop]"), "stream": True, "logprobs": True, "top_logprobs": 200}
    )
    with connect(gateway) as connection:
        connection.sendall(
            b"POST /chat/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
        )
        gateway.await_status(running=1)
        assert gateway.say() == GREETING
    assert gateway.metric("gateway_requests_total", status="499") == 1


@pytest.mark.parametrize("steady", [True, False])
def test_only_a_reader_that_makes_no_progress_is_cut_off(serve, steady):
    gateway = serve(limits={"reader_stall": 1})
    body = orjson.dumps({"content": "x" * 500_000, "with_pieces": True})
    head = b"POST /tokenize HTTP/1.1\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % len(body)
    with socket.create_connection(("127.0.0.1", gateway.http.base_url.port)) as connection:
        connection.sendall(head + body)
        with connection.makefile("rb") as reply:
            pieces = []
            while steady and (piece := reply.read(100_000)):
                pieces.append(piece)
                time.sleep(0.03)  # The reader's pace, at which all of it takes several time-outs.
            (record,) = wait_for(lambda: gateway.http.get("/admin/requests").json()["requests"])
    assert record["status"] == (200 if steady else 499)
    assert not steady or b"".join(pieces).count(b'"piece"') == 500_000


def test_bodies_count_against_the_queue_while_they_arrive(serve):
    gateway = serve(limits={"queue_bytes": "5MiB"})
    half = b"POST /chat/completions HTTP/1.1\r\nContent-Length: 4000000\r\n\r\n" + b" " * 2_000_000
    with ExitStack() as stack:
        for _ in range(10):
            stack.enter_context(connect(gateway)).sendall(half)
        wait_for(lambda: gateway.metric("gateway_requests_total", status="503") == 8)
        assert gateway.say() == GREETING


def test_limit_on_open_files_is_raised(serve):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
    try:
        gateway = serve()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    with ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(connect(gateway))
        assert gateway.say() == GREETING


@pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="sets another process's limit")
def test_running_out_of_descriptors_is_not_blamed_on_the_engine(serve):
    gateway = serve({"stall_timeout": 0.4})
    pid, process = gateway.status()["pid"], psutil.Process(gateway.process.pid)
    limits = process.rlimit(psutil.RLIMIT_NOFILE)
    process.rlimit(psutil.RLIMIT_NOFILE, (3, limits[1]))
    for _ in range(20):  # Over several time-outs.
        assert gateway.post().json()["error"]["code"] == "gateway_overloaded"
        time.sleep(0.1)
    process.rlimit(psutil.RLIMIT_NOFILE, limits)
    assert (gateway.say(), gateway.status()["pid"]) == (GREETING, pid)


def test_reload_applies_new_keys(start):
    gateway = start(config_of(api_keys=["old"]), key="old")
    wait_for(lambda: gateway.http.get("/ready").is_success)
    gateway.write_config(config_of(api_keys=["new"]))
    gateway.process.send_signal(signal.SIGHUP)
    wait_for(lambda: gateway.post().status_code == 401)
    assert gateway.say(headers={"Authorization": "Bearer new"}) == GREETING
