"""Why a child ended, read from its exit code and its last lines."""

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum


class Cause(StrEnum):
    """The kinds of failure, which decide what is tried next."""

    OUT_OF_VRAM = "out_of_memory"
    OUT_OF_RAM = "out_of_ram"
    MTP = "mtp"
    STALL = "stall"
    KILLED = "killed"
    CRASH = "crash"
    CANNOT_START = "cannot_start"
    WRONG_BUILD = "wrong_build"


@dataclass(frozen=True)
class Failure:
    """Why an engine ended, in words for the user."""

    cause: Cause
    summary: str
    last_lines: tuple[str, ...] = ()

    def __str__(self) -> str:
        lines = "".join(f"\n  {line}" for line in self.last_lines)
        return f"{self.summary} Its last lines:{lines}" if lines else self.summary


_MTP_WITH_IMAGE = "MTP and images do not work together on this build."
WRONG_BUILD = "This build of llama.cpp has no code that this card and its driver can run."
_WINDOWS_EXITS = {
    0xC0000135: (
        Cause.CANNOT_START,
        "A DLL is missing. Install Microsoft's Visual C++ Redistributable, and for a CUDA build, "
        "put the files of the release's `cudart-` archive beside llama-server.exe.",
    ),
    0xC0000139: (
        Cause.CANNOT_START,
        "A DLL is too old. Update Microsoft's Visual C++ Redistributable and the GPU's driver.",
    ),
    0xC000001D: (Cause.CANNOT_START, "This build needs a newer CPU. Take another build."),
    0xC0000017: (Cause.OUT_OF_RAM, "The machine ran out of RAM."),
    0xC000012D: (Cause.OUT_OF_RAM, "The machine ran out of RAM, and its page file is too small."),
    0xC0000005: (Cause.CRASH, "llama-server crashed with an access violation."),
    0xC000013A: (Cause.KILLED, "llama-server was ended by Ctrl-C, or with its window."),
}
# The first that matches counts. The wordings are those of llama.cpp's backends and their drivers.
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
        r"PTX was compiled with an unsupported toolchain|no kernel image is available"
        r"|has no device code compatible with|PTX JIT compil\w+ (?:failed|library not found)"
        r"|ROCm error: invalid device function",
        Cause.WRONG_BUILD,
        f"{WRONG_BUILD} Update the driver, or take another build with `llama-gateway engine "
        "install --backend vulkan`.",
    ),
    (
        r"cudaMalloc failed: out of memory|(?:CUDA|ROCm|MUSA) error: out of memory"
        r"|error: the resource allocation failed|BLAS_STATUS_ALLOC_FAILED"
        r"|(?:failed|unable) to allocate (?:CUDA|ROCm|MUSA|Vulkan|Metal|MTL|SYCL|OpenCL)\d*"
        r"(?:_Private|_Mapped|_Split)? (?:Hadamard \w+ )?buffer"
        r"|Device memory allocation of size \d+ failed|ErrorOutOfDeviceMemory"
        r"|CommandBufferCallbackErrorOutOfMemory|backend is in error state"
        r"|error: failed to allocate buffer, size|error: vm_allocate failed"
        r"|can't allocate \d+ Bytes of memory on device|SYCL\d+: cannot allocate"
        r"|_ERROR_OUT_OF_(?:DEVICE_MEMORY|RESOURCES)|out of memory for virtual memory pool"
        r"|failed to allocate [\d.]+ MiB \(err=",
        Cause.OUT_OF_VRAM,
        "The GPU ran out of memory.",
    ),
    (
        r"insufficient memory \(attempted to allocate|std::bad_alloc|bad allocation"
        r"|(?:failed|unable) to allocate (?:CPU\w*|AMX|\w+_Host) buffer|ErrorOutOfHostMemory"
        r"|can't allocate \d+ Bytes of memory on host|_ERROR_OUT_OF_HOST_MEMORY"
        r"|ggml_[cm]alloc: failed to allocate|failed to allocate output buffer",
        Cause.OUT_OF_RAM,
        "The machine ran out of RAM.",
    ),
    (
        r"ErrorDeviceLost|ggml_vulkan: device lost",
        Cause.OUT_OF_VRAM,
        "The driver reset the GPU, as it does when the card is full or one batch takes too long.",
    ),
    # These name no device. They follow one of the lines above, unless that was lost.
    (
        r"failed to allocate (?:compute (?:pp |tg )?buffers|buffer for (?:kv|rs) cache|graph$)",
        Cause.OUT_OF_VRAM,
        "The engine ran out of memory.",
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
    """Returns the failure that an engine's log lines show, if it is a known one."""
    text = "\n".join(lines)
    for pattern, cause, summary in _SIGNS:
        if match := re.search(pattern, text, re.MULTILINE):
            return Failure(cause, summary.format(*match.groups()))
    return None


def diagnose(exit_code: int, lines: Sequence[str], *, drafting_on_image: bool) -> Failure:
    """Returns why an engine ended. Its last lines can be lost, so that may stay unknown."""
    if known := recognise(lines):
        return known
    if exit_code == 0:
        return Failure(Cause.KILLED, "llama-server exited with code 0, as it does on SIGTERM.")
    if failure := windows_exit(exit_code):
        is_mtp = drafting_on_image and failure.cause is Cause.CRASH
        return Failure(Cause.MTP, _MTP_WITH_IMAGE) if is_mtp else failure
    if exit_code > 0:
        return Failure(Cause.CRASH, f"llama-server exited with code {exit_code}.")
    name = next((s.name for s in signal.Signals if s == -exit_code), f"signal {-exit_code}")
    if name in ("SIGKILL", "SIGTERM"):
        hint = "If nobody sent that, the system ran out of RAM."
        return Failure(Cause.KILLED, f"llama-server was ended by {name}. {hint}")
    if drafting_on_image:
        return Failure(Cause.MTP, _MTP_WITH_IMAGE)
    return Failure(Cause.CRASH, f"llama-server crashed with {name}.")


def windows_exit(exit_code: int) -> Failure | None:
    """Returns the failure that one of Windows' status codes stands for."""
    if exit_code < 0xC0000000:
        return None
    crash = Cause.CRASH, f"llama-server crashed with the status 0x{exit_code:X}."
    return Failure(*_WINDOWS_EXITS.get(exit_code, crash))


def last_lines(lines: Sequence[str]) -> tuple[str, ...]:
    """Returns the last few lines of a log that are not blank."""
    shown = [line for line in lines if line.strip()]
    return tuple(shown[-_LAST_LINES:])
