"""What is unwise about a launch plan, and what cannot work at all."""

from collections.abc import Iterable, Iterator

from llama_gateway.config.flags import find, value_of
from llama_gateway.config.values import GIB, MIB, is_off
from llama_gateway.launch.memory import usable_vram
from llama_gateway.launch.plan import Plan, means_all

AGENT_CONTEXT = 64000
_RAM_HEADROOM = 6 * GIB


def size_text(size: float) -> str:
    return f"{size / GIB:.1f} GiB" if size >= GIB else f"{size / MIB:.1f} MiB"


def blockers(plan: Plan) -> list[str]:
    """Reasons why the launch cannot work."""
    found = []
    value_type = value_of(plan.flags, "--cache-type-v", "f16")
    flash = value_of(plan.flags, "--flash-attn")
    if value_type not in ("f16", "bf16", "f32") and (is_off(flash) or flash == "0"):
        found.append(
            f"A quantised V cache ({value_type}) needs flash attention, and the engine crashes "
            "without it. Use `-fa on`, or remove -ctv."
        )
    if plan.need and plan.host_bytes > plan.hardware.ram:
        found.append(
            f"The model needs about {size_text(plan.need.total)}, more than VRAM and RAM "
            f"together ({size_text(plan.hardware.vram + plan.hardware.ram)}). Take a smaller "
            "quant, or lower `context`."
        )
    return found


def warnings(plan: Plan) -> list[str]:
    found = [*_memory_warnings(plan), *_placement_warnings(plan)]
    if unused := plan.hardware.unused_gpu_warning:
        found.insert(0, unused)
    if plan.draft and plan.model.slots > 1 and plan.need and plan.need.recurrent:
        found.append(
            "With MTP and several slots, some builds (b9222 is one) now and then give a request "
            "the recurrent state of another that runs beside it. Use `slots: 1` or `mtp: off`, "
            "unless you know that this build is sound."
        )
    if plan.model.kind == "chat" and plan.context < AGENT_CONTEXT:
        found.append(
            f"A context of {plan.context} serves chat and auxiliary tasks, but is small for an "
            f"agent: its system prompt alone takes 20,000-30,000 tokens, and Hermes needs "
            f"{AGENT_CONTEXT:,}."
        )
    return found


def slow_cpu_warning(plan: Plan, log: Iterable[str]) -> str | None:
    """Only the engine's log tells which instructions it was built with."""
    features = next((line for line in reversed(list(log)) if "system_info:" in line), "")
    if plan.host_bytes > GIB and "SSE3 = 1" in features and "AVX = 1" not in features:
        return (
            "This build uses no AVX, which makes the weights in RAM slow. Point `engine` at one "
            "of llama.cpp's own releases, or at a build of your own."
        )
    return None


def _memory_warnings(plan: Plan) -> Iterator[str]:
    hardware, host = plan.hardware, plan.host_bytes
    if host > GIB and host <= hardware.ram < host + _RAM_HEADROOM:
        yield (
            f"Little RAM is left: the model keeps {size_text(host)} of {size_text(hardware.ram)}. "
            "Expect swapping; offloaded experts usually need 32 GB. Take a smaller quant."
        )
    locks = find(plan.flags, "--mlock") or "mlock" in value_of(plan.flags, "--load-mode")
    if locks and hardware.memlock_limit is not None and hardware.memlock_limit < host:
        yield (
            f"--mlock must lock {size_text(host)}, but the memlock limit is "
            f"{size_text(hardware.memlock_limit)}. Raise it (`ulimit -l unlimited`, or "
            "LimitMEMLOCK=infinity under systemd), or remove the flag."
        )
    if host > GIB and value_of(plan.flags, "--cache-ram") == "-1":
        yield "`--cache-ram -1` lets the prompt cache fill all RAM. Remove it to have it sized."


def _placement_warnings(plan: Plan) -> Iterator[str]:
    header, layers = plan.profile.header, value_of(plan.flags, "--n-gpu-layers")
    if header and layers.isdecimal() and int(layers) and not means_all(layers, header):
        remedy = (
            "offload experts with --n-cpu-moe" if header.get("expert_count") else "let fit do it"
        )
        yield (
            f"-ngl {layers} splits whole layers (there are {header.blocks + 1}), which can cost "
            f"two thirds of the speed. Remove it and set `fit_target`, or {remedy}."
        )
    vram = usable_vram(plan.hardware, plan.flags)
    if plan.placement == "all" and plan.need and vram and plan.need.total > plan.hardware.vram:
        yield (
            f"-ngl {layers} puts about {size_text(plan.need.total)} on "
            f"{size_text(plan.hardware.vram)} of VRAM. Set `fit_target` to have it fitted."
        )
