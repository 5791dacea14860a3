"""The installed wheel on Windows Python, under Wine."""

import json
import os
import shutil
import signal
import socket
import struct
import subprocess

import httpx
import pytest

from tests.support import resources, wine
from tests.support.chats import filler
from tests.support.running import (
    GREETING,
    Gateway,
    Server,
    config_of,
    events_of,
    text_of,
    user,
    wait_for,
)
from tests.support.wine import windows_path

pytestmark = [pytest.mark.windows, pytest.mark.timeout(400)]
PIPES = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
PYTHON = ["wine", str(wine.PYTHON)]
GATEWAY = [*PYTHON, "-m", "llama_gateway"]
# The last lines of the batch file that npm writes for a program.
NPM_SHIM = '@ECHO off\r\nSET dp0=%~dp0\r\n"%_prog%"  "%dp0%\\node_modules\\agent\\cli.js" %*\r\n'


@pytest.fixture(scope="module", autouse=True)
def wine_server():
    """It stays up between commands, which would each start it anew."""
    env = os.environ | wine.VARIABLES
    with subprocess.Popen(["wineserver", "--foreground", "--persistent"], env=env) as server:
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        subprocess.run(["wine", "wineboot"], env=env, **quiet)  # Its services would hold a pipe.
        yield
        subprocess.run(["wineserver", "--kill"], env=env)  # That ends its services too.
        server.terminate()


class Machine:
    def __init__(self, folder, bridge):
        self.folder, self.bridge, self.file = folder, bridge, folder / "Łukasz's config.yaml"
        self.env = {"PATH": os.environ["PATH"], "HOME": str(folder), **wine.VARIABLES}
        self.env["LLAMA_GATEWAY_RELEASES_URL"] = "off"
        self.env["LLAMA_GATEWAY_CONFIG"] = windows_path(self.file)
        self.configure()

    def configure(self, model=None, **top):
        keys = {"model": windows_path(resources.model("mtp")), **(model or {})}
        engine, state = map(windows_path, (self.bridge.program, self.folder / "Łukasz & state"))
        self.file.write_text(json.dumps(config_of(keys, engine=engine, state_dir=state, **top)))

    def run(self, *command, cwd=None, **variables):
        options = {"env": self.env | variables, "cwd": cwd or self.folder, "input": b""}
        done = subprocess.run(command, capture_output=True, **options)
        return (done.stdout + done.stderr).decode().replace("\r\n", "\n")

    def python(self, script, *words):
        return self.run(*PYTHON, "-c", script, *words)


class WindowsGateway(Gateway):
    def __init__(self, machine):
        (log := machine.folder / "gateway.log").unlink(missing_ok=True)
        # Under Wine, Python starts only with pipes for its standard streams.
        piped = ["bash", "-c", 'exec "$@" < <(:) > >(trap "" INT; exec cat) 2>&1', "--"]
        command = [*piped, *GATEWAY, "serve", "--listen", "127.0.0.1:0"]
        Server.__init__(self, command, machine.env, log, machine.folder)
        self.await_url()

    def stop(self):
        self.process.send_signal(signal.SIGINT)  # Wine makes it Ctrl-C.
        self.process.wait(60)
        return super().stop()


@pytest.fixture
def machine(tmp_path):
    with wine.EngineBridge(tmp_path) as bridge:
        yield Machine(tmp_path, bridge)


def test_a_day_on_windows(machine):
    chat, bridge = user(filler("one", 1500)), machine.bridge

    def is_warm(gateway):
        chat.extend([{"role": "assistant", "content": GREETING}, *user("Go on.")])
        return gateway.chat(messages=chat)["timings"]["cache_n"] > 1400

    with WindowsGateway(machine) as gateway:
        assert "Łukasz's config" in gateway.log and "curl.exe" in gateway.log
        with gateway.stream(messages=chat) as lines:
            assert text_of(events_of(lines)) == GREETING
        assert gateway.stop() == 0 and not bridge.running
    with WindowsGateway(machine) as gateway:
        assert is_warm(gateway)
        bridge.running[0].kill()
        assert is_warm(gateway) and gateway.status()["restarts"] == 1
        machine.configure({"context": 16384})
        gateway.await_status(context=16384, state="ready")
        assert is_warm(gateway)
        gateway.http.post("/admin/pause")
        wait_for(lambda: not bridge.running)
        gateway.http.post("/admin/resume")
        assert is_warm(gateway) and "Traceback" not in gateway.log
        gateway.process.kill()
        wait_for(lambda: not bridge.running)


def test_port_survives_resets_and_a_listed_program_pauses(machine):
    machine.configure(yield_to=["cyberpunk*"])
    with WindowsGateway(machine) as gateway:
        for _ in range(200):
            with socket.create_connection(("127.0.0.1", httpx.URL(gateway.url).port)) as client:
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        assert gateway.say() == GREETING
        shutil.copy(wine.PYTHON, game := wine.PYTHON.with_name("Cyberpunk2077.exe"))
        with subprocess.Popen(["wine", game, "-c", "input()"], env=machine.env, **PIPES):
            gateway.await_status(state="stopped")
            assert gateway.http.get("/admin/status").json()["pause"]["by"] == "Cyberpunk2077.exe"
        assert "Traceback" not in gateway.log


def test_agent_gets_its_arguments_as_typed_and_nothing_runs_from_the_working_folder(machine):
    (npm := machine.folder / "npm").mkdir()
    (npm / "claude.cmd").write_text(NPM_SHIM)
    (script := npm / "node_modules/agent/cli.js").parent.mkdir(parents=True)
    script.write_text("import json, sys; print(json.dumps(sys.argv[3:]))")
    shutil.copy(wine.PYTHON, wine.PYTHON.with_name("node.exe"))
    (project := machine.folder / "project").mkdir()
    for name in ("claude.cmd", "node.bat", "nvidia-smi.bat", "a.py"):
        (project / name).write_text("@echo planted > planted.txt")
    words = ["-p", "what does $PATH mean", "*.py", '"a & echo X', "%PATH%\nand more"]
    path = f"{windows_path(npm)};{windows_path(wine.PYTHON.parent)}"
    with WindowsGateway(machine) as gateway:
        launch = [*GATEWAY, "launch", "claude", "--url", gateway.url, "--", *words]
        said = machine.run(*launch, cwd=project, WINEPATH=path)
        assert json.dumps(words) in said.splitlines(), said
        assert "$env:ANTHROPIC_MODEL = 'tiny:coding'" in machine.run(
            *GATEWAY, "connect", "claude", "--url", gateway.url
        )
    assert "memory: needs" in machine.run(*GATEWAY, "check", cwd=project)
    assert not (project / "planted.txt").exists()
    task = machine.run(*GATEWAY, "service")
    assert "-AtLogOn" in task and "Łukasz''s config.yaml" in task


def test_files_that_are_open_are_still_written_and_deleted(machine):
    script = """
import mmap, threading
from functools import partial
from pathlib import Path
from llama_gateway.catalog.hub_cache import delete
from llama_gateway.stored import once_released, write_atomically
write_atomically(file := Path("a.json"), b"old")
with file.open("rb"):
    write_atomically(file, b"new")
with file.open("rb") as opened:
    mapped = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
print(mapped[:].decode())
threading.Timer(0.5, mapped.close).start()
once_released(partial(delete, file), seconds=60)
print(file.exists())
"""
    assert machine.python(script).split() == ["new", "False"]


def test_exit_code_of_a_missing_dll_names_the_remedy(machine):
    (machine.folder / "stub.py").write_text("import os; os._exit(0xC0000135 - 2**32)")
    assert "A DLL is missing" in machine.run(*GATEWAY, "check")


def test_argument_of_a_batch_file_stays_text(machine):
    (machine.folder / "stub.py").write_text("import json, sys; print(json.dumps(sys.argv[1:]))")
    words = ["a & echo X", "C:\\my slots\\", "a|b>c", "^(x)", ""]
    script = "import sys; from llama_gateway.launch.binary import ask; print(ask(sys.argv[1:])[1])"
    program = windows_path(machine.bridge.program)
    assert json.loads(machine.python(script, program, *words)) == words
    assert "would not pass '%PATH%' on as text" in machine.python(script, program, "%PATH%")
