"""Which recipe suits a machine."""

from typing import NamedTuple

from llama_gateway.config.recipes import STARTER
from llama_gateway.config.values import GIB
from llama_gateway.launch.advice import size_text
from llama_gateway.launch.hardware import Hardware
from llama_gateway.launch.memory import DRAFT_MARGIN

# Cards and RAM report a little less than their nominal size.
_RAM_FOR_EXPERTS = 29 * GIB
_DISPLAY_MARGIN = 2560
_RTX_3060_MARGIN = 1736


class Choice(NamedTuple):
    recipe: str
    reasons: list[str]
    fit_target: int | None = None


def choose_recipe(
    hardware: Hardware,
    has_fit: bool,
    drives_display: bool | None,
    *,
    fit_counts_extras: bool = False,
) -> Choice:
    cards = ", ".join(f"{d.description} ({size_text(d.total)})" for d in hardware.devices)
    reasons = [
        f"Found {cards or 'no GPU that the engine can use'}, and {size_text(hardware.ram)} of RAM."
    ]
    reasons += filter(None, [hardware.unused_gpu_warning])
    recipe, why = _by_memory(hardware, has_fit)
    reasons.append(why)
    if recipe in (STARTER, "qwen3.6-8gb", "qwen3.6-12gb-manual"):
        return Choice(recipe, reasons)
    counted = DRAFT_MARGIN if fit_counts_extras else 0
    for_display = _DISPLAY_MARGIN - counted
    if drives_display:
        reasons.append(f"The card drives a display, so {for_display} MiB of it is left free.")
        return Choice(recipe, reasons, for_display)
    if drives_display is None:
        reasons.append(f"If the card drives a display, set `fit_target` to {for_display}.")
    return Choice(recipe, reasons, _RTX_3060_MARGIN - counted if "RTX 3060" in cards else None)


def _by_memory(hardware: Hardware, has_fit: bool) -> tuple[str, str]:
    vram = hardware.vram / GIB
    can_offload = hardware.ram >= _RAM_FOR_EXPERTS and not hardware.shares_memory
    if vram >= 21:
        return "qwen3.6-24gb", "The whole model fits on the GPU, with a long context."
    if vram >= 14.5:
        return "qwen3.6-16gb-vision", "A small quant fits on the GPU, with room for images."
    if vram < 7:
        return STARTER, "Qwen3.6-35B-A3B wants a GPU of 8 GB or more, so this is a small model."
    if not can_offload:
        return STARTER, "Qwen3.6-35B-A3B on this card needs 32 GB of RAM, so this is a small model."
    if not has_fit:
        return "qwen3.6-12gb-manual", "This build has no --fit, so experts are placed by hand."
    if vram >= 10.5:
        return "qwen3.6-12gb", "Experts that do not fit on the GPU run from RAM."
    return "qwen3.6-8gb", "Most experts run from RAM, with a shorter context. Expect it to be slow."
