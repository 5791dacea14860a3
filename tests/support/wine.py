"""Windows Python under Wine, with the gateway's wheel installed. Run it once to set that up.

No Windows build of llama.cpp can be had from conda-forge. So a small Windows program stands in for
the engine's process, and `EngineBridge` runs the Linux engine for as long as that program lives.
"""

import json
import os
import re
import shutil
import socket
import socketserver
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from tests.support import resources

PROJECT = Path(__file__).parents[2]
FOLDER = PROJECT / ".tools/wine"
PYTHON = FOLDER / "python/python.exe"
VARIABLES = {
    "WINEPREFIX": str(FOLDER / "prefix"),
    "WINEDEBUG": "-all",
    "LANG": "C.UTF-8",
    # No .NET, no browser and no debugger. Wine's own C library is too old for NumPy.
    "WINEDLLOVERRIDES": "mscoree=;mshtml=;winedbg.exe=;ucrtbase=n,b",
}
# It sends its arguments to the bridge, prints what comes back, and exits as it is told.
ENGINE_STUB = """
import json, os, socket, sys
with socket.create_connection(("127.0.0.1", PORT)) as bridge, bridge.makefile("rw") as lines:
    keys = {name: value for name, value in os.environ.items() if name.startswith("LLAMA_A")}
    asked = {"words": sys.argv[1:], "env": keys, "cwd": os.getcwd()}
    print(json.dumps(asked), file=lines, flush=True)
    for said in map(json.loads, lines):
        if isinstance(said, int):
            os._exit(said)
        os.write(1, said.encode())
"""


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


def linux_path(word):
    if not re.match(r"[A-Za-z]:\\", word):
        return word
    return f"{FOLDER}/prefix/dosdevices/{word[:2].lower()}{word[2:]}".replace("\\", "/")


class EngineBridge(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.engines, self.program = [], folder / "llama-server.cmd"
        (folder / "stub.py").write_text(ENGINE_STUB.replace("PORT", str(self.server_address[1])))
        self.program.write_text(f'@"{windows_path(PYTHON)}" -S "%~dp0stub.py" %*\r\n')
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    @property
    def running(self):
        return [engine for engine in self.engines if engine.poll() is None]

    def server_close(self):
        self.shutdown()
        for engine in self.running:
            engine.kill()
        super().server_close()


class _Connection(socketserver.StreamRequestHandler):
    def handle(self):
        asked = json.loads(self.rfile.readline())
        command = [resources.engine(), *map(linux_path, asked["words"])]
        options = {"env": asked["env"], "cwd": linux_path(asked["cwd"]), "errors": "replace"}
        piped = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, **options, **piped) as engine, suppress(OSError):
            self.server.engines.append(engine)
            threading.Thread(target=self._end_with_the_stub, args=[engine], daemon=True).start()
            for line in engine.stdout:
                self.wfile.write(json.dumps(line).encode() + b"\n")
            self.wfile.write(b"%d\n" % abs(engine.wait()))
            self.connection.shutdown(socket.SHUT_WR)

    def _end_with_the_stub(self, engine):
        with suppress(OSError):
            self.connection.recv(1)
        engine.kill()


async def _solve_and_install():
    import rattler

    channel, subdirs = ["conda-forge"], ["win-64", "noarch"]
    found = await rattler.solve(channel, ["python 3.11.*", "ucrt"], platforms=subdirs)
    native = [record for record in found if record.subdir != "noarch"]
    await rattler.install(native, PYTHON.parent, platform=rattler.Platform("win-64"))


def _install_python():
    """In a process of its own, which rattler's threads may crash after the work is done."""
    script = f"import asyncio, {__spec__.name} as wine; asyncio.run(wine._solve_and_install())"
    subprocess.run([sys.executable, "-c", script], cwd=PROJECT)
    assert PYTHON.exists()


def _make_prefix():
    env = os.environ | VARIABLES
    subprocess.run(["wine", "winecfg", "-v", "win10"], env=env, check=True, capture_output=True)
    # Wheels that are written in Rust import this function, which Wine 8 has under another name.
    definition = FOLDER / "random.def"
    definition.write_text("EXPORTS\nProcessPrng = advapi32.SystemFunction036\n")
    library = FOLDER / "prefix/drive_c/windows/system32/bcryptprimitives.dll"
    link = ["ld", "-m", "i386pep", "--shared", "--entry=0", "-o", library, definition]
    subprocess.run(link, check=True)
    subprocess.run(["wineserver", "--wait"], env=env, check=True)


def set_up():
    if not (FOLDER / ".complete").exists():
        shutil.rmtree(FOLDER, ignore_errors=True)
        FOLDER.mkdir(parents=True)
        _install_python()
        _make_prefix()
        (FOLDER / ".complete").touch()
    install = [Path(sys.executable).with_name("uv"), "pip", "install", "--quiet", PROJECT]
    install += ["--python", sys.executable, "--python-platform", "windows", "--python-version=3.11"]
    install += [
        "--target",
        PYTHON.parent / "Lib/site-packages",
        "--reinstall-package=llama-gateway",
    ]
    subprocess.run([*install, "--constraints", PROJECT / "constraints.txt"], check=True)


if __name__ == "__main__":
    set_up()
