"""Why a child ended, read from its exit code and its last lines."""

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum


class Cause(StrEnum):
    OUT_OF_VRAM = "out_of_memory"
    OUT_OF_RAM = "out_of_ram"
    MTP = "mtp"
    STALL = "stall"
    KILLED = "killed"
    CRASH = "crash"
    CANNOT_START = "cannot_start"


@dataclass(frozen=True)
class Failure:
    cause: Cause
    summary: str
    last_lines: tuple[str, ...] = ()

    def __str__(self) -> str:
        lines = "".join(f"\n  {line}" for line in self.last_lines)
        return f"{self.summary} Its last lines:{lines}" if lines else self.summary


_MTP_WITH_IMAGE = "MTP and images do not work together on this build."
_SIGNS = [
    (
        r"unknown model architecture: ('.*')",
        Cause.CANNOT_START,
        "This build does not know the architecture {}. Update llama-server; or, if the file was "
        "made for a fork, point `engine` at that fork or take a standard GGUF of the model.",
    ),
    (
        r"V cache quantization requires flash_attn|quantized V cache requires",
        Cause.CANNOT_START,
        "A quantised V cache needs flash attention. Use `-fa on`, or remove -ctv.",
    ),
    (
        r"(MoE cache (?:requires|is too small|does not support) .*)",
        Cause.CANNOT_START,
        "The expert cache cannot work ({}). Remove or raise --moe-cache-mib.",
    ),
    (
        r"mismatch between text model",
        Cause.CANNOT_START,
        "The projector belongs to another model. Take the `mmproj` published with this one.",
    ),
    (
        r"(error: invalid argument: .*|error while handling (?:argument|environment variable) .*)",
        Cause.CANNOT_START,
        "The engine refused its flags ({}). Correct `args` or `env`.",
    ),
    (
        r"model is corrupted or incomplete|failed to read key-value pairs|invalid magic char",
        Cause.CANNOT_START,
        "The model file is incomplete or damaged. Download it again.",
    ),
    (r"GGML_ASSERT\(i01 >= 0 && i01 < ne01\)", Cause.MTP, _MTP_WITH_IMAGE),
    (
        r"cudaMalloc failed: out of memory|(?:CUDA|ROCm) error: out of memory"
        r"|(?:failed|unable) to allocate (?:CUDA|ROCm|Vulkan|Metal|MTL|SYCL)\d* buffer"
        r"|Device memory allocation of size \d+ failed|ErrorOutOfDeviceMemory"
        r"|CommandBufferCallbackErrorOutOfMemory|backend is in error state",
        Cause.OUT_OF_VRAM,
        "The GPU ran out of memory.",
    ),
    (
        r"insufficient memory \(attempted to allocate|std::bad_alloc"
        r"|(?:failed|unable) to allocate CPU\w* buffer",
        Cause.OUT_OF_RAM,
        "The machine ran out of RAM.",
    ),
    # These two also follow a lack of memory, so they come after it.
    (
        r"model doesn't contain MTP layers|failed to create MTP context",
        Cause.MTP,
        "The engine cannot use this file's MTP head.",
    ),
    (
        r"failed to load multimodal model",
        Cause.CANNOT_START,
        "The projector cannot be loaded. Check `mmproj`.",
    ),
]
_LAST_LINES = 8


def recognise(lines: Sequence[str]) -> Failure | None:
    text = "\n".join(lines)
    for pattern, cause, summary in _SIGNS:
        if match := re.search(pattern, text):
            return Failure(cause, summary.format(*match.groups()))
    return None


def diagnose(exit_code: int, lines: Sequence[str], *, drafting_on_image: bool) -> Failure:
    """The last lines can be lost at exit, so the cause may stay unknown."""
    if known := recognise(lines):
        return known
    if exit_code == 0:
        return Failure(Cause.KILLED, "llama-server exited with code 0, as it does on SIGTERM.")
    if exit_code > 0:
        return Failure(Cause.CRASH, f"llama-server exited with code {exit_code}.")
    name = next((s.name for s in signal.Signals if s == -exit_code), f"signal {-exit_code}")
    if name in ("SIGKILL", "SIGTERM"):
        hint = "If nobody sent that, the system ran out of RAM."
        return Failure(Cause.KILLED, f"llama-server was ended by {name}. {hint}")
    if drafting_on_image:
        return Failure(Cause.MTP, _MTP_WITH_IMAGE)
    return Failure(Cause.CRASH, f"llama-server crashed with {name}.")


def last_lines(lines: Sequence[str]) -> tuple[str, ...]:
    shown = [line for line in lines if line.strip()]
    return tuple(shown[-_LAST_LINES:])
