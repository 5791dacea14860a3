"""Changes that made a launch work, remembered for the next start."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, NonNegativeInt, PositiveInt

from llama_gateway.catalog.profile import Profile
from llama_gateway.config.settings import ModelSettings
from llama_gateway.config.values import GIB
from llama_gateway.launch.binary import Binary
from llama_gateway.launch.hardware import Hardware
from llama_gateway.stored import fingerprint

MTP_OFF = "MTP is off."
# A desktop's own use of the card moves by less than this, and a game's by far more.
MUCH_MEMORY = GIB // 2
_LAUNCH_KEYS = ("model", "mmproj", "kind", "context", "slots", "mtp", "fit_target", "args", "env")


class Learned(BaseModel, frozen=True):
    """The smaller settings with which a launch has worked, and the steps that led to them."""

    version: Literal[1] = 1
    extra_margin: NonNegativeInt = 0
    n_cpu_moe: PositiveInt | None = None
    ubatch: PositiveInt | None = None
    context: PositiveInt | None = None
    expert_cache: NonNegativeInt | None = None
    mtp_off: bool = False
    steps: tuple[str, ...] = ()
    free_vram: NonNegativeInt | None = None
    """The bytes that were free on the cards when memory last ran out."""

    def as_it_applies_to(self, hardware: Hardware) -> "Learned":
        """Returns this without its smaller settings, if more of the card is free than was then."""
        if self.free_vram is None or hardware.free_vram < self.free_vram + MUCH_MEMORY:
            return self
        return Learned(mtp_off=True, steps=(MTP_OFF,)) if self.mtp_off else Learned()


def launch_settings(model: ModelSettings) -> dict[str, object]:
    """Returns the keys that decide a model's command line."""
    return {key: getattr(model, key) for key in _LAUNCH_KEYS}


def learned_path(
    state_dir: Path, model: ModelSettings, profile: Profile, binary: Binary, hardware: Hardware
) -> Path:
    """Returns the file that holds what this launch has learned.

    Another build, file, setting or card gives another path, and so a fresh try.
    """
    cards = [(device.description, round(device.total / GIB)) for device in hardware.devices]
    machine = (cards, round(hardware.ram / GIB))
    key = fingerprint(binary.identity, profile.identity, launch_settings(model), machine)
    return state_dir / "learned" / f"{key}.json"
