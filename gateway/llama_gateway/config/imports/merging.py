"""Makes one model of the entries that differ only in what a request can say.

Each name becomes an alias, so switching between them loads nothing.
"""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from llama_gateway.config.flags import Flag, find, flatten, number_of, parse_command, without
from llama_gateway.config.imports.imported import Imported
from llama_gateway.config.keyed_flags import thinking_switch
from llama_gateway.config.settings import SAMPLING_KEYS, Alias
from llama_gateway.stored import fingerprint

_SAMPLING_FLAGS = {f"--{key.replace('_', '-')}": key for key in SAMPLING_KEYS} | {
    "--temp": "temperature",
    "--typical": "typical_p",
    "--top-nsigma": "top_n_sigma",
}
_PER_REQUEST = (*_SAMPLING_FLAGS, "--reasoning", "--reasoning-effort", "--n-predict")


class _Split(NamedTuple):
    launch: dict[str, Any]
    """A model's keys, with only what needs an engine of its own."""
    request: dict[str, Any]
    """The rest, as the keys of an alias."""


def merge_twins(imported: Imported, name_for: Callable[[Path], str]) -> None:
    """Changes `imported` in place. `name_for` gives a merged model the name of its file."""
    splits = {name: _split(entry) for name, entry in imported.models.items()}
    twins = defaultdict(list)
    for name, split in splits.items():
        flags = parse_command(split.launch["args"])[0]
        in_any_order = sorted([flag.name, *flag.values] for flag in flags)
        twins[fingerprint(split.launch | {"args": in_any_order})].append(name)
    for names in (names for names in twins.values() if len(names) > 1):
        first = splits[names[0]].launch
        merged = name_for(Path(first["model"].removeprefix("hf:").partition(":Q")[0]))
        while merged in imported.models or merged in imported.aliases:
            merged += "-base"
        imported.models = {
            merged if name == names[0] else name: first if name == names[0] else entry
            for name, entry in imported.models.items()
            if name not in names[1:]
        }
        for alias, keys in imported.aliases.items():
            if keys["model"] in names:
                imported.aliases[alias] = splits[keys["model"]].request | keys | {"model": merged}
        imported.aliases |= {name: {"model": merged} | splits[name].request for name in names}
        imported.notes.append(
            f"{', '.join(names)} differ only in what a request can say. They became aliases of "
            f"{merged}, so switching between them loads nothing."
        )


def _split(entry: dict[str, Any]) -> _Split:
    flags = parse_command(entry.get("args", ()))[0]
    request: dict[str, Any] = {
        _SAMPLING_FLAGS[flag.name]: flag.value for flag in flags if flag.name in _SAMPLING_FLAGS
    }
    kwargs = dict(entry.get("chat_template_kwargs") or {})
    if (thinks := thinking_switch(tuple(flags))) is not None:
        kwargs.setdefault("enable_thinking", thinks)
    if (effort := find(flags, "--reasoning-effort")) and effort.value != "default":
        kwargs.setdefault("reasoning_effort", effort.value)
    request |= {"chat_template_kwargs": kwargs} if kwargs else {}
    if (limit := number_of(flags, "--n-predict", 0)) > 0:
        request["max_tokens"] = limit
    try:
        alias = Alias.model_validate(request).model_dump(exclude_defaults=True)
    except ValidationError:
        return _Split(entry | {"args": flatten(flags)}, {})
    left = [flag for flag in without(flags, *_PER_REQUEST) if not _is_no_budget(flag)]
    launch = {key: value for key, value in entry.items() if key != "chat_template_kwargs"}
    return _Split(launch | {"args": flatten(left)}, alias)


def _is_no_budget(flag: Flag) -> bool:
    return flag.name == "--reasoning-budget" and flag.value in ("0", "-1")
