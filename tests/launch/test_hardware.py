import subprocess
import sys

import pytest

from llama_gateway.config.values import MIB
from llama_gateway.launch.failures import Cause, diagnose
from llama_gateway.launch.hardware import drives_display, gpu_vendors, parse_devices
from llama_gateway.launch.suitability import choose_recipe
from tests.support.facts import machine


def test_device_listing():
    devices = parse_devices(
        "Available devices:\n  BLAS: MKL (0 MiB, 0 MiB free)\n"
        "  CUDA0: NVIDIA GeForce RTX 3080 Ti (11909 MiB, 11650 MiB free)\n"
        "  Vulkan0: AMD Radeon (RADV NAVI31) (24560 MiB, 24000 MiB free)\n"
    )
    assert [(d.name, d.total // MIB) for d in devices] == [("CUDA0", 11909), ("Vulkan0", 24560)]


def test_cards_and_monitors_are_read_from_sysfs(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert (gpu_vendors(tmp_path), drives_display(tmp_path)) == ((), None)
    for name, text in {
        "bus/pci/devices/0000:00:02.0/vendor": "0x8086",
        "bus/pci/devices/0000:00:02.0/class": "0x030000",
        "bus/pci/devices/0000:03:00.0/vendor": "0x1002",
        "bus/pci/devices/0000:03:00.0/class": "0x030000",
        "class/drm/card0/device/vendor": "0x8086",
        "class/drm/card0-eDP-1/status": "connected",
        "class/drm/card1/device/vendor": "0x1002",
        "class/drm/card1-DP-1/status": "disconnected",
    }.items():
        (file := tmp_path / "sys" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text + "\n")
    assert (gpu_vendors(tmp_path), drives_display(tmp_path)) == (("AMD",), False)
    file.write_text("connected\n")
    assert drives_display(tmp_path)


@pytest.mark.parametrize(
    ("hardware", "has_fit", "display", "choice"),
    [
        (machine(0), True, None, ("starter", None)),
        (machine(7.8), True, True, ("qwen3.6-8gb", None)),
        (machine(11.6, 31), True, False, ("qwen3.6-12gb", None)),
        (machine(11.6, card="NVIDIA GeForce RTX 3060"), True, False, ("qwen3.6-12gb", 1736)),
        (machine(11.6), True, True, ("qwen3.6-12gb", 2560)),
        (machine(11.6), False, False, ("qwen3.6-12gb-manual", None)),
        (machine(11.6, 16), True, False, ("starter", None)),
        (machine(15.5, 16), True, False, ("qwen3.6-16gb-vision", None)),
        (machine(23.6), True, None, ("qwen3.6-24gb", None)),
    ],
)
def test_recipe_for_a_machine(hardware, has_fit, display, choice):
    chosen = choose_recipe(hardware, has_fit, display)
    assert (chosen.recipe, chosen.fit_target) == choice


@pytest.mark.parametrize(
    ("code", "line", "cause"),
    [
        (1, "alloc_tensor_range: failed to allocate CUDA0 buffer of size 1", Cause.OUT_OF_VRAM),
        (-6, "vk::Device::allocateMemory: ErrorOutOfDeviceMemory", Cause.OUT_OF_VRAM),
        (-6, "insufficient memory (attempted to allocate 9 MB)", Cause.OUT_OF_RAM),
        (-11, "V cache quantization requires flash_attn", Cause.CANNOT_START),
        (1, "model doesn't contain MTP layers", Cause.MTP),
        (-11, "", Cause.CRASH),
        (-9, "", Cause.KILLED),
    ],
)
def test_cause_of_an_exit(code, line, cause):
    assert diagnose(code, [line], drafting_on_image=False).cause is cause


@pytest.mark.parametrize("platform", ["win32", "darwin"])
def test_imports_on_other_platforms(platform):
    """Only our own branches can be tried here, so the libraries are imported first."""
    script = f"""
import sys, llama_gateway.app
for name in [name for name in sys.modules if name.startswith("llama_gateway")]:
    del sys.modules[name]
sys.platform = {platform!r}
if sys.platform == "win32":
    sys.modules.update(dict.fromkeys(["resource", "fcntl", "uvloop"]))
import llama_gateway.app, llama_gateway.engine.process as process
print(process.Guard.__module__)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.strip().endswith("windows_job" if platform == "win32" else "process"), (
        result.stderr
    )
