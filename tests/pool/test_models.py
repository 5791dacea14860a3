"""Several models, reloading and shutting down."""

import shutil
import signal

import pytest

from tests.support import resources
from tests.support.running import GREETING, config_of, events_of, is_gone, text_of, user, wait_for


def states(gateway):
    return {
        name: m["state"] for name, m in gateway.http.get("/admin/status").json()["models"].items()
    }


def test_swap_waits_for_requests_spares_pinned_and_keeps_the_cache(serve, background):
    gateway = serve(models={"a": {}, "b": {}, "kept": {"pinned": True}})
    assert states(gateway) == {"a": "ready", "b": "stopped", "kept": "stopped"}
    assert gateway.http.post("/admin/models/kept/load").json()["state"] == "ready"
    history = user("x" * 1000 + "[loop]")
    with gateway.stream(messages=history, model="a", max_tokens=600) as lines:
        other = background(gateway.say, model="b", headers={"X-Priority": "high"})
        assert text_of(events_of(lines)) == "tick tock " * 300
    assert other.result() == GREETING
    assert states(gateway) == {"a": "stopped", "b": "ready", "kept": "ready"}
    assert gateway.http.get("/ready").status_code == 200
    history += [{"role": "assistant", "content": "tick"}, *user("[hello]")]
    assert gateway.chat(messages=history, model="a")["timings"]["cache_n"] > 1000


def test_alternating_clients_do_not_thrash(serve, background):
    gateway = serve(models={"a": {}, "b": {}})
    clients = [
        background(lambda name=name: [gateway.say(model=name) for _ in range(10)]) for name in "ab"
    ]
    assert [client.result() for client in clients] == [[GREETING] * 10] * 2
    assert gateway.log.count("is ready after") <= 3


def test_context_is_known_before_a_model_is_loaded(serve):
    gateway = serve(
        models={"a": {}, "e": {"model": resources.model("encoder"), "kind": "embedding"}}
    )
    gateway.await_status("e", state="stopped", context=2048)
    assert gateway.http.get("/v1/models/e").json()["context_length"] == 2048


def test_missing_file_evicts_nothing(serve):
    gateway = serve(models={"a": {}, "b": {"model": "absent.gguf"}})
    assert (
        gateway.post(model="b").status_code
        == gateway.http.post("/admin/models/b/load").status_code
        == 503
    )
    assert states(gateway) == {"a": "ready", "b": "failed"}


def test_file_that_has_gone_evicts_nothing_and_one_that_returns_is_found(serve, tmp_path):
    file = tmp_path / "b.gguf"
    shutil.copy(resources.model("mtp"), file)
    gateway = serve(models={"a": {}, "b": {"model": "b.gguf"}})
    assert gateway.say(model="b") == gateway.say(model="a") == GREETING
    pid = gateway.status("a")["pid"]
    file.unlink()
    assert gateway.post(model="b").json()["error"]["code"] == "model_failed"
    assert (states(gateway), gateway.status("a")["pid"]) == ({"a": "ready", "b": "failed"}, pid)
    shutil.copy(resources.model("fork"), file)  # Of no known family.
    gateway.await_status("b", state="stopped", last_error=None)
    assert "top_k" not in gateway.chat(path="/admin/explain", model="b")["request"]
    shutil.copy(resources.model("mtp"), file)
    assert gateway.chat(path="/admin/explain", model="b")["request"]["top_k"] == 20


def test_unload_ends_a_load_and_another_model_makes_the_gateway_ready(start, stand_in, background):
    stand_in.set(hold=True)
    gateway = start(config_of(models={"a": {}, "b": {}}, engine=str(stand_in)))
    for name in "ab":
        load = background(gateway.http.post, f"/admin/models/{name}/load")
        gateway.await_status(name, state="starting")
        wait_for(lambda name=name: gateway.status(name)["pid"])
        assert gateway.http.post(f"/admin/models/{name}/unload").json()["state"] == "stopped"
        assert "unloaded before it was ready" in load.result().text
        assert states(gateway) == {"a": "stopped", "b": "stopped"}
    assert gateway.http.get("/ready").status_code == 503
    stand_in.set(hold=False)
    assert gateway.say(model="b") == GREETING
    assert gateway.http.get("/ready").status_code == 200


def test_idle_model_unloads_however_much_it_is_watched(serve):
    gateway = serve({"idle_unload": 1})

    def watch():
        statuses = [
            gateway.http.get(path).status_code
            for path in ("/metrics", "/v1/models", "/ready", "/props", "/slots")
        ]
        return statuses == [200, 200, 200, 503, 503] and gateway.status()["state"] == "stopped"

    wait_for(watch)
    assert watch()
    assert gateway.say() == GREETING


def test_reload_restarts_only_a_changed_launch_after_its_requests(serve, background):
    gateway = serve(models={"a": {}, "b": {}, "c": {}}, max_loaded=3)
    gateway.say(model="b"), gateway.say(model="c")
    pids = {name: gateway.status(name)["pid"] for name in "abc"}
    changed = config_of(
        models={"a": {"context": 8192}, "b": {"default_mode": "coding"}},
        aliases={"new": {"model": "b"}},
        max_loaded=3,
    )
    with gateway.stream("[loop]", max_tokens=2000) as lines:
        gateway.write_config(changed)
        gateway.process.send_signal(signal.SIGHUP)
        wait_for(lambda: "was reloaded" in gateway.log)
        queued = background(gateway.say)
        assert text_of(events_of(lines)) == "tick tock " * 1000
    assert queued.result() == GREETING
    assert gateway.post(model="new").headers["x-gateway-mode"] == "coding"
    assert (gateway.status("a")["context"], gateway.status("b")["pid"]) == (8192, pids["b"])
    wait_for(lambda: is_gone(pids["a"]) and is_gone(pids["c"]))


def test_broken_file_is_reported_and_the_old_one_serves_until_it_is_mended(serve):
    gateway = serve()
    pid = gateway.status()["pid"]
    laughs = "".join(f"k{n + 1}: &k{n + 1} [{f'*k{n},' * 9}]\n" for n in range(12))
    broken = {
        "did you mean `context`": config_of({"contxt": 1}),
        "Did you mean --flash-attn": config_of({"args": "--flash-atn on"}),
        "gateway.yaml:5: models.tiny.model: Cannot read": config_of({"model": "typo.gguf"}),
        "typo-mmproj.gguf": config_of({"mmproj": "typo-mmproj.gguf"}),
        "does not know the architecture": config_of({"model": resources.model("fork")}),
        "gateway.yaml:4: this cannot be read": "models:\n  tiny:\n    model: m\n    args: -_\n",
        "anchors repeat": f"k0: &k0 1\n{laughs}",
    }
    for phrase, config in broken.items():
        (gateway.file.write_text if isinstance(config, str) else gateway.write_config)(config)
        gateway.process.send_signal(signal.SIGHUP)
        wait_for(
            lambda p=phrase: p in str(gateway.http.get("/admin/status").json()["config_error"])
        )
        assert (gateway.say(), gateway.status()["pid"]) == (GREETING, pid)
    gateway.write_config(config_of({"context": 4096}))
    gateway.await_status(state="ready", context=4096)


def test_unload_right_after_a_reload_leaves_nothing_loaded(serve):
    gateway = serve()
    pid = gateway.status()["pid"]
    with gateway.stream("[loop]", max_tokens=1500) as lines:
        gateway.write_config(config_of({"context": 4096}))
        gateway.await_status(context=4096)
        gateway.http.post("/admin/models/tiny/unload")
        assert is_gone(pid) and text_of(events_of(lines)) == "tick tock " * 750
    assert gateway.status()["state"] == "stopped"


def test_mended_config_revives_a_failed_model(start):
    gateway = start(config_of({"model": "typo.gguf"}))
    gateway.await_status(state="failed")
    gateway.write_config(config_of())
    assert gateway.ready().say() == GREETING


def test_sigterm_lets_requests_finish(serve):
    gateway = serve()
    pid = gateway.status()["pid"]
    with gateway.stream("[loop]", max_tokens=1500) as lines:
        gateway.process.terminate()
        wait_for(lambda: gateway.http.get("/ready").status_code == 503)
        assert (gateway.http.get("/health").status_code, gateway.post().status_code) == (200, 503)
        assert text_of(events_of(lines)) == "tick tock " * 750
    assert (gateway.process.wait(30), is_gone(pid)) == (0, True)


@pytest.mark.parametrize(("grace", "presses"), [(0.2, 1), (600, 2)])
def test_grace_running_out_or_a_second_ctrl_c_ends_requests_with_an_error(serve, grace, presses):
    gateway = serve(shutdown_grace=grace)
    pid = gateway.status()["pid"]
    with gateway.stream("[loop]") as lines:
        for _ in range(presses):
            gateway.process.send_signal(signal.SIGINT)
            wait_for(lambda: "Stopping" in gateway.log)
        assert events_of(lines)[-1]["error"]["code"] == "shutting_down"
    assert (gateway.process.wait(30), is_gone(pid)) == (0, True)


def test_stopping_while_the_model_loads(start, stand_in):
    stand_in.set(hold=True)
    gateway = start(config_of(engine=str(stand_in)))
    pid = wait_for(lambda: gateway.status()["pid"])
    assert (gateway.stop(), is_gone(pid)) == (0, True)


def test_auto_keeps_what_fits_on_the_card_and_evicts_the_least_recently_used(serve, stand_in):
    stand_in.set(devices=["CUDA0: Card (4000 MiB, 1800 MiB free)"])  # For two, and the margin.
    models = {name: {"context": 1024} for name in "abc"} | {"all": {"fit_target": 512}}
    gateway = serve(models=models, max_loaded="auto", engine=str(stand_in))
    for name, loaded in (("b", "a b"), ("a", "a b"), ("c", "a c"), ("all", "all"), ("b", "b")):
        assert gateway.say(model=name) == GREETING
        assert [n for n in models if gateway.status(n)["state"] == "ready"] == loaded.split()
