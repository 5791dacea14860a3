"""Each coding agent's set-up, as variables, flags or a file, from what a running gateway offers."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from llama_gateway.cli.shell import exports
from llama_gateway.cli.snippets import Offer
from llama_gateway.dialects.wire import Json

# Longer than a load and a long prompt together. The gateway has limits of its own.
_PATIENCE_MS = 3_600_000
_MOST_OUTPUT = 32000
_PROVIDER = "llama-gateway"
_KEY_VARIABLE = "LLAMA_GATEWAY_API_KEY"
_CLAUDE_PROVIDERS = ("BEDROCK", "VERTEX", "FOUNDRY", "MANTLE", "GATEWAY*", "ANTHROPIC_*")
_CLAUDE_ELSEWHERE = (
    "ANTHROPIC_*",
    *(f"CLAUDE_CODE_USE_{provider}" for provider in _CLAUDE_PROVIDERS),
    "CLAUDE_CODE_OAUTH_*",
    "CLAUDE_CODE_API_KEY_FILE_DESCRIPTOR",
    "CLAUDE_CODE_SUBAGENT_MODEL",
)
# The `auto` mode has Anthropic's servers check each call, and denies those that were not checked.
_CLAUDE_SETTINGS = json.dumps({"permissions": {"disableAutoMode": "disable"}})


@dataclass(frozen=True)
class Setup:
    """What points one agent at the gateway: for `connect` to print, and for `launch` to use."""

    text: str
    """For the user to keep."""
    variables: dict[str, str]
    flags: list[str] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)
    """The content of each temporary file, by the variable that names it."""
    scripts: dict[str, str] = field(default_factory=dict)
    """The content of each temporary JavaScript file, by the flag that names it."""
    unset: tuple[str, ...] = ()
    """Patterns, with `*`, of the variables that would send the agent elsewhere."""


@dataclass(frozen=True)
class Agent:
    """A coding agent that the gateway can set up."""

    title: str
    package: str
    first_prompt: int
    """Tokens, before the user has said anything."""
    set_up: Callable[[Offer], Setup]

    def context_warning(self, context: int) -> str | None:
        if context >= (least := 3 * self.first_prompt + 8000):
            return None
        return (
            f"A context of {context:,} is small for {self.title}, whose first prompt alone takes "
            f"about {self.first_prompt:,} tokens. Raise the model's `context` to {least:,} or more."
        )


def _output_limit(offer: Offer) -> int:
    return min(_MOST_OUTPUT, offer.context // 4)


def _claude(offer: Offer) -> Setup:
    main = offer.main
    variables = {
        "ANTHROPIC_BASE_URL": offer.remote.url,
        "ANTHROPIC_AUTH_TOKEN": offer.key,
        "ANTHROPIC_MODEL": main,
        "ANTHROPIC_DEFAULT_FABLE_MODEL": main,
        "ANTHROPIC_DEFAULT_OPUS_MODEL": main,
        "ANTHROPIC_DEFAULT_SONNET_MODEL": main,
        # Sub-agents take this one, so it must have no small cap.
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": offer.in_mode("instruct"),
        "ANTHROPIC_SMALL_FAST_MODEL": offer.alias("high"),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(offer.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(_output_limit(offer)),
        "API_TIMEOUT_MS": str(_PATIENCE_MS),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    heading = "# Run these in your shell, or put them under `env` in ~/.claude/settings.json."
    remark = f"# Add this to that file too: {_CLAUDE_SETTINGS}"
    text = f"{heading}\n{exports(variables)}\n{remark}"
    return Setup(text, variables, ["--settings", _CLAUDE_SETTINGS], unset=_CLAUDE_ELSEWHERE)


def _codex(offer: Offer) -> Setup:
    top = {
        "model": offer.main,
        "model_provider": _PROVIDER,
        "model_context_window": offer.context,
        "model_auto_compact_token_limit": offer.context - _output_limit(offer) // 2,
    }
    provider = {"name": _PROVIDER, "base_url": offer.base, "stream_idle_timeout_ms": _PATIENCE_MS}
    table = f"model_providers.{_PROVIDER}"

    def lines(values: Json, prefix: str = "", gap: str = " = ") -> list[str]:
        return [f"{prefix}{k}{gap}{json.dumps(v, ensure_ascii=False)}" for k, v in values.items()]

    token = {"experimental_bearer_token": offer.key} if offer.remote.key else {}
    heading = "# Merge into ~/.codex/config.toml. The first lines go above any [table]."
    text = [heading, *lines(top), "", f"[{table}]", *lines(provider | token)]
    # Others can read a command line, so there the key is only named.
    given = lines(top, gap="=") + lines(provider | {"env_key": _KEY_VARIABLE}, f"{table}.", "=")
    flags = [word for setting in given for word in ("-c", setting)]
    return Setup("\n".join(text), {_KEY_VARIABLE: offer.key}, flags)


def _opencode(offer: Offer) -> Setup:
    main, small = offer.main, offer.alias("high")
    abilities = {
        "limit": {"context": offer.context, "output": _output_limit(offer)},
        "tool_call": True,
        "modalities": {
            "input": ["text", "image"] if offer.chat["vision"] else ["text"],
            "output": ["text"],
        },
    }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": _PROVIDER,
        "options": {
            "baseURL": offer.base,
            "apiKey": offer.key,
            **dict.fromkeys(("timeout", "headerTimeout", "chunkTimeout"), _PATIENCE_MS),
        },
        "models": {small: abilities, main: abilities | {"reasoning": True}},
    }
    config = {
        "model": f"{_PROVIDER}/{main}",
        "small_model": f"{_PROVIDER}/{small}",
        "provider": {_PROVIDER: provider},
    }
    launched = json.dumps(config | {"enabled_providers": [_PROVIDER]})
    return Setup(json.dumps(config, indent=2), {"OPENCODE_CONFIG_CONTENT": launched})


def _qwen(offer: Offer) -> Setup:
    variables = {
        "OPENAI_BASE_URL": offer.base,
        "OPENAI_API_KEY": offer.key,
        "OPENAI_MODEL": offer.main,
        "QWEN_STREAM_IDLE_TIMEOUT_MS": str(_PATIENCE_MS),
        "QWEN_STREAM_MAX_LIFETIME_MS": str(4 * _PATIENCE_MS),
    }
    generation = {"contextWindowSize": offer.context, "timeout": _PATIENCE_MS}
    settings = {
        "security": {"auth": {"selectedType": "openai"}},
        "model": {"name": offer.main, "generationConfig": generation},
        "fastModel": offer.in_mode("instruct"),
    }
    text = json.dumps(settings | {"env": variables}, indent=2)
    return Setup(text, variables, files={"QWEN_CODE_SYSTEM_SETTINGS_PATH": json.dumps(settings)})


def _pi(offer: Offer) -> Setup:
    model = {
        "id": offer.main,
        "name": offer.main,
        "reasoning": True,
        "input": ["text", "image"] if offer.chat["vision"] else ["text"],
        "cost": dict.fromkeys(("input", "output", "cacheRead", "cacheWrite"), 0),
        "contextWindow": offer.context,
        "maxTokens": _output_limit(offer),
    }
    provider = {"baseUrl": offer.base, "api": "openai-completions", "models": [model]}
    # pi expands `$NAME` in a key, and runs one that begins with `!` as a command.
    literal = re.sub(r"\$|^!", r"$\g<0>", offer.key)
    text = json.dumps({"providers": {_PROVIDER: provider | {"apiKey": literal}}}, indent=2)
    arguments = json.dumps([_PROVIDER, provider | {"apiKey": f"${_KEY_VARIABLE}"}])
    script = f"export default (pi) => pi.registerProvider(...{arguments});"
    flags = ["--provider", _PROVIDER, "--model", offer.main]
    return Setup(text, {_KEY_VARIABLE: offer.key}, flags, scripts={"--extension": script})


AGENTS = {
    "claude": Agent("Claude Code", "@anthropic-ai/claude-code", 15000, _claude),
    "codex": Agent("Codex", "@openai/codex", 11000, _codex),
    "opencode": Agent("OpenCode", "opencode-ai", 9000, _opencode),
    "qwen": Agent("Qwen Code", "@qwen-code/qwen-code", 17500, _qwen),
    "pi": Agent("pi", "@earendil-works/pi-coding-agent", 2000, _pi),
}
