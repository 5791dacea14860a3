"""Which of llama.cpp's builds suit a machine."""

import platform
import re
import shutil
import sys
from collections.abc import Iterable
from dataclasses import dataclass

from llama_gateway.launch.binary import ask
from llama_gateway.launch.hardware import gpu_vendors

_SYSTEMS = {"linux": "ubuntu", "darwin": "macos", "win32": "win"}
_FIRST_CUDA_13_CARD, _FIRST_CUDA_13_DRIVER, _FIRST_CUDA_12_DRIVER = 7.5, 580, 525
_BLACKWELL, _FIRST_BLACKWELL_TOOLKIT = 10.0, (12, 8)


@dataclass(frozen=True)
class Machine:
    system: str
    """As the releases spell it, and so is `processor`."""
    processor: str
    vendors: tuple[str, ...] = ()
    cards: tuple[float, ...] = ()
    """The compute capability of each NVIDIA card."""
    driver: int | None = None

    @property
    def backends(self) -> list[str]:
        """Best first. ROCm's builds need its libraries, which Vulkan's do not."""
        if self.system == "macos":
            return ["metal"]
        if "NVIDIA" in self.vendors:
            return ["cuda", "vulkan"]
        return ["vulkan"] if self.vendors else ["cpu"]

    def runs_cuda(self, toolkit: tuple[int, int]) -> bool:
        if toolkit[0] >= 13:
            is_recent = min(self.cards, default=0) >= _FIRST_CUDA_13_CARD
            return is_recent and (self.driver or 0) >= _FIRST_CUDA_13_DRIVER
        if max(self.cards, default=0) >= _BLACKWELL and toolkit < _FIRST_BLACKWELL_TOOLKIT:
            return False
        return toolkit[0] < 12 or (self.driver or _FIRST_CUDA_12_DRIVER) >= _FIRST_CUDA_12_DRIVER


def this_machine() -> Machine:
    rows = []
    if smi := shutil.which("nvidia-smi"):
        said = ask([smi], "--query-gpu=compute_cap,driver_version", "--format=csv,noheader")[1]
        rows = re.findall(r"^(\d+\.\d+), *(\d+)\.", said, re.MULTILINE)
    processor = platform.machine().lower()
    return Machine(
        _SYSTEMS.get(sys.platform, sys.platform),
        {"x86_64": "x64", "amd64": "x64", "aarch64": "arm64"}.get(processor, processor),
        gpu_vendors(),
        tuple(float(card) for card, _ in rows),
        int(rows[0][1]) if rows else None,
    )


def suitable_archives(
    names: Iterable[str], machine: Machine, backend: str | None = None
) -> list[tuple[str, str]]:
    """Each one's kind, such as `cuda-12.8`, and its name. Best first."""
    system, processor = map(re.escape, (machine.system, machine.processor))
    pattern = re.compile(rf"llama-.+-bin-{system}-(?:(.+)-)?{processor}\.(?:tar\.gz|zip)")
    plain = "metal" if machine.system == "macos" else "cpu"
    offered = {match[1] or plain: name for name in names if (match := pattern.fullmatch(name))}
    suitable = []
    for wanted in [backend] if backend else machine.backends:
        kinds = [kind for kind in offered if re.fullmatch(rf"{re.escape(wanted)}(-[\d.]+)?", kind)]
        if wanted == "cuda":  # Named with its toolkit, it is the user's own choice.
            kinds = [kind for kind in kinds if machine.runs_cuda(_toolkit(kind))]
        suitable += [(kind, offered[kind]) for kind in sorted(kinds, key=_toolkit, reverse=True)]
    return suitable


def conda_specs(machine: Machine, backend: str | None = None) -> list[str]:
    """The solver heeds the driver's age, and knows nothing of the card's."""
    builds = {"metal": "mps", "cuda": "cuda" if machine.runs_cuda((13, 0)) else "cuda12"}
    kinds = [backend] if backend else dict.fromkeys([*machine.backends, "cpu"])
    return [f"llama.cpp * {builds.get(kind, kind)}*" for kind in kinds]


def _toolkit(kind: str) -> tuple[int, int]:
    major, minor, *_ = [*map(int, re.findall(r"\d+", kind)), 0, 0]
    return major, minor
