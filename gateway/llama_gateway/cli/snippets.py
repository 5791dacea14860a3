"""Each client's configuration, written from what a running gateway offers."""

import io
import shlex
from dataclasses import dataclass

from ruamel.yaml import YAML

from llama_gateway.cli import shell
from llama_gateway.cli.remote import Remote
from llama_gateway.cli.shell import curl_line
from llama_gateway.dialects.wire import Json
from llama_gateway.errors import GatewayError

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
    """The names that a running gateway offers, with the chat model that a client is to use."""

    remote: Remote
    entries: list[Json]
    chat: Json

    @classmethod
    def of(cls, remote: Remote, model: str | None) -> "Offer":
        entries = remote.ask("/v1/models").get("data", [])
        chats = [e for e in entries if e.get("kind") == "chat" and model in (None, e["id"])]
        if not chats:
            problem = f"{remote.url} is no llama-gateway with a chat model {model or ''}"
            raise GatewayError(f"{problem.strip()}. See the names at /v1/models.")
        return cls(remote, entries, chats[0])

    @property
    def context(self) -> int:
        return int(self.chat["context_length"])

    @property
    def main(self) -> str:
        """The name for an agent's own turns: the one that was asked for, if that has a mode."""
        return str(self.chat["id"]) if self.chat["mode"] else self.in_mode("coding")

    @property
    def base(self) -> str:
        return f"{self.remote.url}/v1"

    @property
    def key(self) -> str:
        return self.remote.key or "local"

    def in_mode(self, mode: str) -> str:
        return f"{self.chat['root']}:{mode}"

    def alias(self, priority: str, *, for_code: bool = False) -> str:
        """Returns a name for direct answers at this priority. Autocomplete's has the lowest cap."""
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


def _as_yaml(heading: list[str], keys: Json, remarks: list[str]) -> str:
    yaml, text = YAML(), io.StringIO()
    # Hermes reads YAML 1.1, where more words need quotes.
    yaml.version, yaml.width = (1, 1), 4096
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.representer.ignore_aliases = lambda _: True
    yaml.dump(keys, text)
    body = text.getvalue().partition("---\n")[2].rstrip()
    return "\n".join([*(f"# {line}" for line in heading), body, *(f"  # {x}" for x in remarks)])


def for_continue(offer: Offer) -> str:
    context = offer.chat["context_length"]

    def entry(title: str, model: str, roles: list[str], limit: int = 0, **more: object) -> Json:
        keys = {"provider": "openai", "model": model, "apiBase": offer.base, "apiKey": offer.key}
        options = {"contextLength": context, "maxTokens": min(limit, context // 4)}
        sized = {"defaultCompletionOptions": options} if limit else {}
        return {"name": title, **keys, "roles": roles, **sized, **more}

    abilities = ["tool_use", *(["image_input"] if offer.chat["vision"] else [])]
    entries = [
        entry("Local chat", offer.main, ["chat"], 16384, capabilities=abilities),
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
    missing = []
    for kind, role in (("embedding", "embed"), ("rerank", "rerank")):
        if model := offer.first(kind):
            entries.append(entry(f"Local {role}", model["id"], [role]))
        else:
            missing.append(
                f"For the role `{role}`, add a model with `kind: {kind}` to the gateway."
            )
    heading = "Save as ~/.continue/config.yaml, or copy the entries under `models` into yours."
    keys = {"name": "llama-gateway", "version": "1.0.0", "schema": "v1", "models": entries}
    return _as_yaml([heading], keys, missing)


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
    heading, keys = ["Merge into config.yaml in HERMES_HOME (~/.hermes)."], {}
    if context >= _HERMES_LEAST_CONTEXT:
        heading.append("Leave `model` out to keep your main model, and run only side tasks here.")
        keys["model"] = server | {"default": offer.main}
    else:
        left_out["compression"] = too_small
        heading.append(f"This cannot be the main model: {too_small}.")
    tasks = {
        task: server | {"model": names[work], "timeout": timeout}
        for task, (work, timeout) in _HERMES_TASKS.items()
        if task not in left_out
    }
    remarks = [f"{task} is left out: {reason}." for task, reason in left_out.items()]
    return _as_yaml(heading, {**keys, "auxiliary": tasks}, remarks)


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


def for_aider(offer: Offer) -> str:
    names = {"model": offer.main, "weak-model": offer.in_mode("instruct")}
    keys = {key: f"openai/{name}" for key, name in names.items()}
    server = {"openai-api-base": offer.base, "openai-api-key": offer.key, "timeout": 3600}
    habits = {"edit-format": "diff", "show-model-warnings": False}
    history = {"max-chat-history-tokens": offer.context // 2}
    return _as_yaml(["Merge into ~/.aider.conf.yml."], keys | server | habits | history, [])


def for_cline(offer: Offer) -> str:
    options = ["--baseurl", offer.base, "--apikey", offer.key, "--modelid", offer.main]
    return "\n".join(
        [
            "# In the editor, give the provider `OpenAI Compatible` these values, and set",
            f"# its context window to {offer.context}. For the command line, run this:",
            shell.join(["cline", "auth", "--provider", "openai-compatible", *options]),
        ]
    )


def for_openai(offer: Offer) -> str:
    values = {"BASE_URL": offer.base, "API_KEY": offer.key, "MODEL": offer.main}
    heading = f"# For any client of OpenAI's API. The model's context is {offer.context} tokens."
    return (
        f"{heading}\n{shell.exports({f'OPENAI_{name}': value for name, value in values.items()})}"
    )


def for_curl(offer: Offer) -> str:
    url = offer.remote.url
    key = shell.bearer(offer.remote.key)
    return "\n".join(
        [
            "# A direct answer",
            curl_line(url, offer.in_mode("instruct"), key),
            "# Thinking first, streamed",
            curl_line(url, offer.in_mode("thinking"), key, stream=True),
        ]
    )
