"""Whether a build knows a model's architecture, found without loading the model."""

import struct
import tempfile
from pathlib import Path

import tenacity

from llama_gateway.launch.binary import ask
from llama_gateway.launch.failures import Cause, Failure, recognise
from llama_gateway.launch.plan import Plan

_GGUF_VERSION = 3
_STRING = 8
_TRIES = 5


def architecture_problem(plan: Plan) -> str | None:
    """No flag lists them. So the engine is given a file with that name in it and nothing else."""
    if not plan.profile.header:
        return None
    key, name = b"general.architecture", plan.profile.header.architecture.encode()
    layout = f"<4sIQQ Q{len(key)}s I Q{len(name)}s"
    fields = (b"GGUF", _GGUF_VERSION, 0, 1, len(key), key, _STRING, len(name), name)
    with tempfile.TemporaryDirectory() as folder:
        probe = Path(folder, "probe.gguf")
        probe.write_bytes(struct.pack(layout, *fields).ljust(256, b"\0"))
        flags = ("-m", str(probe), "--host", "127.0.0.1", "--port", "0")
        # The engine does not flush its log at exit, and can lose it all.
        output = tenacity.Retrying(
            retry=tenacity.retry_if_result(lambda said: "error loading model" not in said),
            stop=tenacity.stop_after_attempt(_TRIES),
            retry_error_callback=lambda _: "",
        )(lambda: ask(plan.binary.path, *flags)[1])
    lines = [line for line in output.splitlines() if "unknown model architecture" in line]
    return failure.summary if (failure := recognise(lines)) else None


def explain_failed_start(failure: Failure, plan: Plan) -> Failure:
    """An unknown architecture ends the engine so soon that its log may not say so."""
    if failure.cause is not Cause.CRASH:
        return failure
    problem = architecture_problem(plan)
    return Failure(Cause.CANNOT_START, problem, failure.last_lines) if problem else failure
