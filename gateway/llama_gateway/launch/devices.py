"""Reads `--list-devices`, and picks the devices that the engine will really use.

The rules are those of `llama_prepare_model_devices` in llama.cpp's src/llama.cpp: a card counts
once, however many backends list it, and an integrated GPU counts only where there is no card. The
listing shows neither a device's id nor its type, so both are told from its name.
"""

import re
from dataclasses import dataclass

from llama_gateway.config.values import MIB

_DEVICE = re.compile(r"^\s+(\w+): (.*) \((\d+) MiB, (\d+) MiB free\)", re.MULTILINE)
# Vulkan says whether a device shares the RAM, in builds that print their debug lines.
_VULKAN_SHARES = re.compile(r"^ggml_vulkan: (\d+) = .* \| uma: (\d)", re.MULTILINE)
_INTEGRATED = re.compile(
    r"Intel.*(?:HD Graphics|Iris(?!.*MAX)|Arc(?:\(TM\))? (?:Graphics|1\d0[VT]|B3[79]0))"
    r"|Intel(?:\(R\))? (?:Xe )?Graphics"
    r"|Radeon(?: ?\(TM\))? (?:Graphics|\d{3}M|80\d0S|(?:RX )?Vega (?:\d|1[01])\b)|Ryzen|Custom GPU"
    r"|Apple|Adreno|Mali|Tegra|Orin|NVIDIA (?:GB10|Thor)",
    re.IGNORECASE,
)
# A driver that is older than its card has no name for it, and gives only the chip's.
_DISCRETE_CHIP = re.compile(
    r"RADV (?:NAVI|POLARIS|VEGA[12]\d|ARCTURUS|GFX1(?:10[012]|2))"
    r"|\((?:BMG|DG\d)|\[0x(?:56|e2)",  # Intel's Alchemist and Battlemage, by name or PCI id.
    re.IGNORECASE,
)
# ROCm gives the chip in a line of its own. These chips are only on cards, and no owner of an
# integrated GPU makes it pass for one of them with `HSA_OVERRIDE_GFX_VERSION`.
_ROCM_CARD = re.compile(r"^\s*Device (\d+): .*, gfx(?:90[68a]|94\d|12\d\d)\b", re.MULTILINE)
_VENDORS = {"NVIDIA": "NVIDIA|GeForce|Quadro|Tesla", "AMD": "AMD|Radeon", "Intel": "Intel"}
# Backends count a card's memory a little differently.
_SAME_SIZE = 0.1


@dataclass(frozen=True)
class Device:
    """One GPU, as the engine lists it."""

    name: str
    description: str
    total: int
    free: int
    """Both in bytes."""
    is_integrated: bool = False
    """Whether its memory is the machine's RAM."""

    @property
    def backend(self) -> str:
        return self.name.rstrip("0123456789")

    @property
    def vendor(self) -> str | None:
        return next(
            (v for v, words in _VENDORS.items() if re.search(words, self.description)), None
        )


def parse_devices(listing: str) -> tuple[Device, ...]:
    """Returns the devices of a listing that the engine uses unless it is told otherwise."""
    stated = {f"Vulkan{number}": uma == "1" for number, uma in _VULKAN_SHARES.findall(listing)}
    stated |= {f"ROCm{number}": False for number in _ROCM_CARD.findall(listing)}
    listed = [
        Device(
            name, text, int(total) * MIB, int(free) * MIB, stated.get(name, _is_integrated(text))
        )
        for name, text, total, free in _DEVICE.findall(listing)
        if int(total) and "llvmpipe" not in text  # BLAS and software renderers are listed too.
    ]
    cards = _each_once([device for device in listed if not device.is_integrated])
    if any(card.backend != "RPC" for card in cards):
        return tuple(cards)
    integrated = [device for device in listed if device.is_integrated]
    return (*cards, *(device for device in integrated if device.backend == integrated[0].backend))


def _is_integrated(description: str) -> bool:
    return bool(_INTEGRATED.search(description) and not _DISCRETE_CHIP.search(description))


def _each_once(listed: list[Device]) -> list[Device]:
    kept: list[Device] = []
    seen_again: set[tuple[str, str]] = set()
    for device in listed:
        twins = [
            (earlier.name, device.backend) for earlier in kept if _may_be_one_card(earlier, device)
        ]
        if twin := next((twin for twin in twins if twin not in seen_again), None):
            seen_again.add(twin)
        else:
            kept.append(device)
    return kept


def _may_be_one_card(one: Device, other: Device) -> bool:
    is_alike = one.vendor == other.vendor and abs(one.total - other.total) <= _SAME_SIZE * one.total
    return is_alike and one.backend != other.backend and "RPC" not in (one.backend, other.backend)
