"""Flags in `args` that stand for one of a model's keys."""

import json
from typing import Any

from llama_gateway.config.flags import Flag, find, flatten, parse_command, without, words_of
from llama_gateway.config.values import is_off, parse_count

MTP_TYPES = ("draft-mtp", "mtp")

_PLAIN_KEYS = {
    "--model": "model",
    "--mmproj": "mmproj",
    "--parallel": "slots",
    "--fit-target": "fit_target",
    "--sleep-idle-seconds": "idle_unload",
}
_KINDS = {"--embeddings": "embedding", "--reranking": "rerank"}
_SEVERAL_MODELS = """is for llama-server's router, which the gateway replaces. List the models \
in a config file instead:

models:
  first:
    model: /path/to/first.gguf
  second:
    model: /path/to/second.gguf
    args: -fa on"""
_REFUSED = {
    name: reason
    for names, reason in {
        "--host --port": "belongs to the gateway; set the top-level key `listen`",
        "--api-key --api-key-file": "belongs to the gateway; set the top-level key `api_keys`",
        "--hf-token": "would show the token to other users; set the variable HF_TOKEN",
        "--ssl-key-file --ssl-cert-file": "is not offered; end TLS in a reverse proxy",
        "--model-url -mu --mmproj-url -mmu --docker-repo -dr": (
            "is not offered; download the file and give its path, or use hf:REPO:QUANT"
        ),
        "--models-preset --models-dir --models-max --models-autoload --no-models-autoload": (
            _SEVERAL_MODELS
        ),
    }.items()
    for name in names.split()
}


def lift_flags(model: dict[str, Any]) -> dict[str, Any]:
    """The model's keys, with those that `args` spells as flags moved out of it."""
    flags, variables = parse_command(words_of(model.get("args") or []))
    for flag in flags:
        if flag.name in _REFUSED:
            raise ValueError(f"{flag.spelling} {_REFUSED[flag.name]}")
    lifter = _Lifter(model, flags)
    lifter.lift_plain_keys()
    lifter.lift_hub_model()
    lifter.lift_context()
    lifter.lift_mtp()
    lifter.lift_template_kwargs()
    if variables and isinstance(env := model.get("env") or {}, dict):
        lifter.keys["env"] = variables | env
    return lifter.keys | {"args": flatten(lifter.flags)}


class _Lifter:
    def __init__(self, model: dict[str, Any], flags: list[Flag]) -> None:
        self.keys = dict(model)
        self.flags = flags

    def lift_plain_keys(self) -> None:
        for name, key in _PLAIN_KEYS.items():
            # -1 is the engine's way to say "the default".
            if (flag := self._take(name)) and flag.value != "-1":
                self._set(key, flag.value, flag)
        if flag := find(self.flags, "--reranking") or find(self.flags, "--embeddings"):
            self._set("kind", _KINDS[flag.name], flag)
            self.flags = without(self.flags, *_KINDS)
        # A projector is only ever loaded when it is named.
        self.flags = without(self.flags, "--no-mmproj", "--mmproj-auto")

    def lift_hub_model(self) -> None:
        repo, file = self._take("--hf-repo"), self._take("--hf-file")
        if repo:
            name = f"{repo.value.partition(':')[0]}/{file.value}" if file else repo.value
            self._set("model", f"hf:{name}", repo)
        elif file:
            raise ValueError(f"{file.spelling} needs -hf REPO beside it")

    def lift_context(self) -> None:
        if flag := self._take("--ctx-size"):
            # The flag is shared among the slots, while the key is per slot.
            slots = max(parse_count(self.keys.get("slots") or 1), 1)
            self._set("context", parse_count(flag.value) // slots, flag)

    def lift_mtp(self) -> None:
        given = [flag for flag in self.flags if flag.name == "--spec-type"]
        types = [name for flag in given for name in flag.value.split(",")]
        if given and given[-1].value == "none":
            types = []
        others = [name for name in types if name not in (*MTP_TYPES, "none")]
        self.flags = without(self.flags, "--spec-type")
        if others:
            self.flags.append(Flag.of("--spec-type", ",".join(others)))
        asked = any(name in MTP_TYPES for name in types)
        if not asked and (others or find(self.flags, "--model-draft", "--hf-repo-draft")):
            self.keys.setdefault("mtp", "off")  # Another kind of drafting, with its own length.
        elif given and not asked:
            self._set("mtp", "off", given[-1])
        elif length := self._take("--spec-draft-n-max"):
            self._set("mtp", length.value, length)
        elif asked:
            self._set("mtp", "auto", given[-1])

    def lift_template_kwargs(self) -> None:
        if flag := self._take("--chat-template-kwargs"):
            try:
                kwargs = json.loads(flag.value)
            except ValueError:
                raise ValueError(
                    f"{flag.spelling} takes JSON in single quotes, like '{{\"key\": true}}'"
                ) from None
            self._set("chat_template_kwargs", kwargs, flag)

    def _take(self, name: str) -> Flag | None:
        flag = find(self.flags, name)
        if flag and len(flag.values) != 1:
            raise ValueError(f"{flag.spelling} takes one value; quote a value that has spaces")
        self.flags = without(self.flags, name)
        return flag

    def _set(self, key: str, value: object, flag: Flag) -> None:
        if self.keys.get(key) is not None:
            raise ValueError(f"`{key}` and {flag.spelling} set the same thing; keep one of them")
        self.keys[key] = value


def thinking_switch(flags: tuple[Flag, ...]) -> bool | None:
    """Whether these flags turn thinking on or off, if they say."""
    if (budget := find(flags, "--reasoning-budget")) and budget.value == "0":
        return False
    if (switch := find(flags, "--reasoning")) and switch.value != "auto":
        return not is_off(switch.value) and switch.value != "0"
    return None
