"""Each client's configuration, written from what a running gateway offers."""

import json
import re
import shlex
from dataclasses import dataclass

from llama_gateway.cli.curl import curl_line
from llama_gateway.cli.remote import Remote
from llama_gateway.dialects.wire import Json

_HERMES_LEAST_CONTEXT = 64000
# Each task's kind of work, and its time-out in seconds.
_HERMES_TASKS = {
    "approval": ("quick", 60),
    "goal_judge": ("quick", 60),
    "title_generation": ("quick", 60),
    "memory_query_rewrite": ("quick", 15),
    "tts_audio_tags": ("quick", 60),
    "skills_hub": ("direct", 120),
    "mcp": ("direct", 120),
    "web_extract": ("direct", 360),
    "vision": ("direct", 180),
    "compression": ("direct", 600),
    "triage_specifier": ("direct", 180),
    "kanban_decomposer": ("direct", 240),
    "profile_describer": ("background", 300),
    "monitor": ("background", 300),
    "curator": ("background", 600),
    "background_review": ("background", 600),
    "moa_reference": ("thinking", 900),
    "moa_aggregator": ("thinking", 900),
}


@dataclass(frozen=True)
class Offer:
    remote: Remote
    entries: list[Json]
    chat: Json

    @property
    def base(self) -> str:
        return f"{self.remote.url}/v1"

    @property
    def key(self) -> str:
        return self.remote.key or "local"

    def in_mode(self, mode: str) -> str:
        return f"{self.chat['root']}:{mode}"

    def alias(self, priority: str, *, for_code: bool = False) -> str:
        """A name for direct answers at this priority. Autocomplete's has the lowest cap."""
        fitting = [
            entry
            for entry in self.entries
            if (entry["root"], entry["mode"], entry["priority"])
            == (self.chat["root"], "instruct", priority)
        ]
        fitting.sort(key=lambda entry: entry["max_output_tokens"] or 2**31, reverse=not for_code)
        return str(fitting[0]["id"]) if fitting else self.in_mode("instruct")

    def first(self, kind: str) -> Json | None:
        return next((entry for entry in self.entries if entry["kind"] == kind), None)


def _block(keys: Json, indent: int) -> str:
    """YAML lines. A value is written as JSON unless it is a plain word."""

    def plain(value: object) -> str:
        is_word = isinstance(value, str) and re.fullmatch(r"[A-Za-z][\w./:-]{4,}\w", value)
        return str(value) if is_word else json.dumps(value)

    return "\n".join(f"{' ' * indent}{key}: {plain(value)}" for key, value in keys.items())


def for_continue(offer: Offer) -> str:
    context = offer.chat["context_length"]

    def entry(title: str, model: str, roles: list[str], limit: int = 0, **more: object) -> str:
        keys = {"provider": "openai", "model": model, "apiBase": offer.base, "apiKey": offer.key}
        options = {"contextLength": context, "maxTokens": min(limit, context // 4)}
        sized = {"defaultCompletionOptions": options} if limit else {}
        return f"  - name: {title}\n" + _block({**keys, "roles": roles, **sized, **more}, 4)

    abilities = ["tool_use", *(["image_input"] if offer.chat["vision"] else [])]
    entries = [
        entry("Local chat", offer.in_mode("coding"), ["chat"], 16384, capabilities=abilities),
        entry(
            "Local edit",
            offer.in_mode("instruct"),
            ["chat", "edit", "apply"],
            8192,
            capabilities=abilities,
        ),
        # An entry of its own, or its temperature of 0.01 would stick to chat and edit.
        entry(
            "Local autocomplete",
            offer.alias("high", for_code=True),
            ["autocomplete"],
            128,
            autocompleteOptions={"modelTimeout": 1000},
            requestOptions={"headers": {"X-Priority": "high"}},
        ),
    ]
    for kind, role in (("embedding", "embed"), ("rerank", "rerank")):
        model = offer.first(kind)
        missing = f"  # For the role `{role}`, add a model with `kind: {kind}` to the gateway."
        entries.append(entry(f"Local {role}", model["id"], [role]) if model else missing)
    heading = "# Save as ~/.continue/config.yaml, or copy the entries under `models` into yours."
    return "\n".join(
        [heading, "name: llama-gateway\nversion: 1.0.0\nschema: v1\nmodels:", *entries]
    )


def for_hermes(offer: Offer) -> str:
    context = offer.chat["context_length"]
    names = {
        "quick": offer.alias("high"),
        "direct": offer.in_mode("instruct"),
        "background": offer.alias("low"),
        "thinking": offer.in_mode("thinking"),
    }
    server = {"provider": "custom", "base_url": offer.base, "api_key": offer.key}
    too_small = (
        f"Hermes needs a context of {_HERMES_LEAST_CONTEXT:,}, and the model has {context:,}"
    )
    left_out = {} if offer.chat["vision"] else {"vision": "the model has no `mmproj`"}
    lines = ["# Merge into config.yaml in HERMES_HOME (~/.hermes)."]
    if context >= _HERMES_LEAST_CONTEXT:
        lines.append("# Leave `model` out to keep your main model, and run only side tasks here.")
        lines += ["model:", _block(server | {"default": offer.in_mode("coding")}, 2)]
    else:
        left_out["compression"] = too_small
        lines.append(f"# This cannot be the main model: {too_small}.")
    lines.append("auxiliary:")
    for task, (work, timeout) in _HERMES_TASKS.items():
        if task in left_out:
            lines.append(f"  # {task} is left out: {left_out[task]}.")
        else:
            lines += [f"  {task}:", _block(server | {"model": names[work], "timeout": timeout}, 4)]
    return "\n".join(lines)


def for_lightrag(offer: Offer) -> str:
    def binding(prefix: str, kind: str, host: str, model: str) -> Json:
        values = {
            "BINDING": kind,
            "BINDING_HOST": host,
            "BINDING_API_KEY": offer.key,
            "MODEL": model,
        }
        return {f"{prefix}_{name}": value for name, value in values.items()}

    values = binding("LLM", "openai", offer.base, offer.alias("low")) | {
        "LLM_TIMEOUT": 600,
        "MAX_ASYNC": offer.chat["slots"] + 1,
        # It counts with another tokenizer, and the answer needs room too.
        "MAX_TOTAL_TOKENS": min(30000, offer.chat["context_length"] * 2 // 3),
    }
    lines = ["# Save as .env in LightRAG's working folder."]
    if embedder := offer.first("embedding"):
        probe = offer.remote.ask("/v1/embeddings", {"model": embedder["id"], "input": "size"})
        values |= binding("EMBEDDING", "openai", offer.base, embedder["id"])
        values["EMBEDDING_DIM"] = len(probe["data"][0]["embedding"])
        values |= {"EMBEDDING_TOKEN_LIMIT": embedder["context_length"], "EMBEDDING_TIMEOUT": 120}
    else:
        lines.append("# LightRAG needs embeddings too: add a model with `kind: embedding`.")
    if reranker := offer.first("rerank"):
        values |= binding("RERANK", "cohere", f"{offer.base}/rerank", reranker["id"])
    return "\n".join([*lines, *(f"{k}={shlex.quote(str(v))}" for k, v in values.items())])


def for_curl(offer: Offer) -> str:
    url = offer.remote.url
    key = offer.remote.key and re.sub(r'([$`"\\])', r"\\\1", offer.remote.key)
    return "\n".join(
        [
            "# A direct answer",
            curl_line(url, offer.in_mode("instruct"), key),
            "# Thinking first, streamed",
            curl_line(url, offer.in_mode("thinking"), key, stream=True),
        ]
    )
