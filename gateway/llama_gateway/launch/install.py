"""Finding llama-server, or installing conda-forge's build of it."""

import asyncio
import logging
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from llama_gateway.catalog.hub import require_space
from llama_gateway.errors import SetupError
from llama_gateway.launch.hardware import gpu_vendors
from llama_gateway.state import cache_dir

# Packages unpack to about this many times their size, and are cached beside the result.
_UNPACKED = 6
log = logging.getLogger(__name__)


def find_engine(configured: Path | None) -> Path:
    """The configured engine, else the one on PATH, else one in the user's cache. It blocks."""
    if configured:
        return configured
    if on_path := shutil.which("llama-server"):
        return Path(on_path).absolute()
    backends = backend_preferences(gpu_vendors())
    specs = [f"llama.cpp * {backend}*" for backend in backends]
    return install_engine(specs, cache_dir() / "engines" / backends[0])


def backend_preferences(vendors: Sequence[str]) -> list[str]:
    """Kinds of build, best first. The solver takes the newest one that the driver can run."""
    if sys.platform == "darwin":
        return ["mps", "cpu"]
    if "NVIDIA" in vendors:
        return ["cuda", "vulkan", "cpu"]
    return ["vulkan", "cpu"] if vendors else ["cpu"]


def install_engine(specs: Sequence[str], prefix: Path) -> Path:
    from filelock import FileLock

    program = "Library/bin/llama-server.exe" if sys.platform == "win32" else "bin/llama-server"
    complete = prefix / ".complete"
    if complete.exists():
        return prefix / program
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{prefix}.lock"):
            if not complete.exists():
                shutil.rmtree(prefix, ignore_errors=True)  # What an interrupted install left.
                log.info("Installing llama.cpp from conda-forge into %s", prefix)
                _run_installer(specs, prefix)
                complete.touch()
    except OSError as error:
        raise SetupError(f"Cannot install the engine in {prefix}: {error.strerror}.") from None
    return prefix / program


def _run_installer(specs: Sequence[str], prefix: Path) -> None:
    # In a process of its own, so that the solver's memory is given back.
    command = [sys.executable, "-P", "-m", __name__, str(prefix), *specs]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
    if not result.stdout.startswith("Installed"):
        raise SetupError(
            f"Cannot install llama.cpp from conda-forge: {result.stdout.strip() or 'interrupted'}\n"
            "Check the network, or install llama-server yourself and set `engine` to its path."
        )
    log.info("%s", result.stdout.strip())


async def _install(prefix: Path, specs: Sequence[str]) -> str:
    import rattler
    from rattler.exceptions import SolverError

    gateway = rattler.Gateway(cache_dir=cache_dir() / "conda" / "index")
    machine = rattler.VirtualPackage.detect()
    for spec in specs:
        try:
            records = await rattler.solve(
                ["conda-forge"], [spec], gateway=gateway, virtual_packages=machine
            )
            break
        except SolverError:
            continue
    else:
        raise SetupError("it has no build for this machine")
    require_space(prefix, _UNPACKED * sum(r.size or 0 for r in records), "set XDG_CACHE_HOME")
    await rattler.install(records, prefix, cache_dir=cache_dir() / "conda" / "packages")
    engine = next(record for record in records if record.name.normalized == "llama.cpp")
    return f"Installed llama.cpp {engine.version} ({engine.build})"


if __name__ == "__main__":
    try:
        print(asyncio.run(_install(Path(sys.argv[1]), sys.argv[2:])), flush=True)
    except (Exception, KeyboardInterrupt) as failure:
        print(failure, flush=True)
