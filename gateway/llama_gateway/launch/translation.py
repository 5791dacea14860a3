"""Rewrites flags into the ones that this build understands."""

import difflib
from collections.abc import Sequence

from llama_gateway.config.flags import Flag, find, value_of, without
from llama_gateway.errors import ConfigError
from llama_gateway.launch.binary import Binary

# Flags that only some builds have, and that a model serves correctly without.
_TUNING = {
    *("--fit", "--fit-target", "--fit-ctx", "--cache-ram", "--cache-reuse", "--ctx-checkpoints"),
    *("--checkpoint-every-n-tokens", "--checkpoint-min-step", "--defrag-thold", "-dt"),
    *("--cache-idle-slots", "--no-cache-idle-slots", "--kv-unified", "--no-kv-unified"),
    *("--moe-cache-mib", "--moe-cache-cpu-share", "--spec-draft-sampling", "--kv-unified-per-slot"),
    *("--spec-draft-n-ubatch", "--no-reasoning-preserve"),
    *("--spec-draft-n-max", "--spec-draft-n-min", "--spec-draft-p-min", "--spec-draft-p-split"),
    *("--cache-type-k-draft", "--cache-type-v-draft", "--spec-type", "--spec-default"),
    *("--mmap", "--no-mmap", "--mlock", "--direct-io", "--no-direct-io", "--no-host"),
    *("--no-warmup", "--warmup", "--backend-sampling", "-bs", "--threads-http", "--no-webui"),
    *("--reasoning", "--reasoning-preserve", "--reasoning-effort", "--reasoning-budget-message"),
    *("--sse-ping-interval", "--cors-origins", "--jinja", "--cont-batching", "-cb"),
}
_CHECKPOINT_SPACING = ("--checkpoint-every-n-tokens", "--checkpoint-min-step")
# Where -1 used to mean the whole context.
_SPANS = ("--repeat-last-n", "--dry-penalty-last-n", "--checkpoint-min-step")
_LOADING = ("--mmap", "--no-mmap", "--mlock", "--direct-io", "--no-direct-io")
_LOAD_MODES = {
    "auto": (),
    "mmap": (),
    "none": ("--no-mmap",),
    "mlock": ("--no-mmap", "--mlock"),
    "mmap+mlock": ("--mlock",),
    "dio": ("--direct-io",),
}


def translate(flags: Sequence[Flag], binary: Binary, context: int, notes: list[str]) -> list[Flag]:
    """Returns the flags as this build takes them. Each change adds to `notes`."""
    translated = []
    for flag in _translate_loading(list(flags), binary, notes):
        if new := _respell(flag, binary):
            new = _translate_value(new, binary, context)
            _check_values(new, binary)
            if new != flag:
                notes.append(f"`{flag}` became `{new}`, which is how this build spells it.")
            translated.append(new)
        elif flag.name in _TUNING:
            notes.append(f"Dropped `{flag}`: this build does not have it.")
        else:
            known = [*binary.flags, *_TUNING]
            near = difflib.get_close_matches(flag.spelling, known, n=1, cutoff=0.5)
            remedy = f"Did you mean {near[0]}?" if near else "See `llama-server --help`."
            raise ConfigError(f"{binary.path.name} has no flag {flag.spelling}. {remedy}")
    return translated


def _respell(flag: Flag, binary: Binary) -> Flag | None:
    if flag.spelling in binary.flags:
        return flag
    for name in (flag.name, *(_CHECKPOINT_SPACING if flag.name in _CHECKPOINT_SPACING else ())):
        if spelling := binary.spelling(name):
            return Flag(spelling, flag.values)
    return None


def _translate_value(flag: Flag, binary: Binary, context: int) -> Flag:
    if flag.name in _SPANS and flag.value == "-1" and not binary.mentions(flag.name, "-1"):
        return Flag.of(flag.spelling, context)
    if flag.name == "--n-gpu-layers" and not binary.mentions(flag.name, "all"):
        number = {"all": "999", "auto": "-1"}.get(flag.value)
        return Flag.of(flag.spelling, number) if number else flag
    if flag.name in ("--flash-attn", "--fit") and not flag.values:
        # Older guides write the bare switch.
        return Flag.of(flag.spelling, "on") if binary.flags[flag.spelling].takes_value else flag
    return flag


def _check_values(flag: Flag, binary: Binary) -> None:
    takes_value = binary.flags[flag.spelling].takes_value
    if takes_value and not flag.values:
        raise ConfigError(f"{flag.spelling} needs a value after it.")
    if flag.values and not takes_value:
        raise ConfigError(f"{flag.spelling} takes no value; remove {' '.join(flag.values)!r}.")


def _translate_loading(flags: list[Flag], binary: Binary, notes: list[str]) -> list[Flag]:
    old = [flag for flag in flags if flag.name in _LOADING]
    mode = find(flags, "--load-mode")
    if old and binary.has("--load-mode"):
        new = mode or Flag.of("--load-mode", _load_mode(old, binary))
        notes.append(f"`{' '.join(map(str, old))}` became `{new}`, as this build has it.")
        return [*without(flags, *_LOADING, "--load-mode"), new]
    if mode and not binary.has("--load-mode"):
        if (names := _LOAD_MODES.get(value_of(flags, "--load-mode"))) is None:
            raise ConfigError(f"--load-mode takes one of {', '.join(_LOAD_MODES)}.")
        notes.append(f"`{mode}` became `{' '.join(names) or 'the default'}`, as this build has it.")
        return [*without(flags, "--load-mode"), *map(Flag, names)]
    return flags


def _load_mode(old: list[Flag], binary: Binary) -> str:
    mapping = find(old, "--mmap", "--no-mmap")
    mapped = not mapping or mapping.name == "--mmap"
    if find(old, "--mlock"):
        # Until the combined mode existed, `mlock` itself meant mapped and locked.
        return "mmap+mlock" if mapped and binary.mentions("--load-mode", "mmap+mlock") else "mlock"
    if find(old, "--direct-io"):
        return "dio"
    return "mmap" if mapped else "none"
