"""Whether a build knows a model's architecture, found without loading the model."""

import tempfile
from pathlib import Path

import tenacity

from llama_gateway.launch.binary import ask
from llama_gateway.launch.failures import Cause, Failure, recognise
from llama_gateway.launch.plan import Plan
from llama_gateway.launch.stub_models import write_bare_header

_TRIES = 5


def architecture_problem(plan: Plan) -> str | None:
    """Says so if the build does not know the model's architecture.

    No flag lists them. So the engine is given a file with that name in it and nothing else.
    """
    if not plan.profile.header:
        return None
    with tempfile.TemporaryDirectory() as folder:
        probe = Path(folder, "probe.gguf")
        write_bare_header(probe, plan.profile.header.architecture)
        flags = ("-m", str(probe), "--host", "127.0.0.1", "--port", "0")
        # The engine does not flush its log at exit, and can lose it all.
        output = tenacity.Retrying(
            retry=tenacity.retry_if_result(lambda said: "error loading model" not in said),
            stop=tenacity.stop_after_attempt(_TRIES),
            retry_error_callback=lambda _: "",
        )(lambda: ask(plan.binary.command, *flags)[1])
    lines = [line for line in output.splitlines() if "unknown model architecture" in line]
    return failure.summary if (failure := recognise(lines)) else None


def explain_failed_start(failure: Failure, plan: Plan) -> Failure:
    """Returns a better cause for a failed start, if one can be found.

    An unknown architecture ends the engine so soon that its log may not say so.
    """
    if failure.cause is not Cause.CRASH:
        return failure
    problem = architecture_problem(plan)
    return Failure(Cause.CANNOT_START, problem, failure.last_lines) if problem else failure
