"""Names everything that a saved state depends on, beyond its tokens."""

from contextlib import suppress
from pathlib import Path

from llama_gateway.launch.plan import Plan
from llama_gateway.stored import file_identity, fingerprint

# A flag with one of these in its name changes what is computed, or how it is laid out.
_WORDS = """cache-type flash kv parallel rope yarn lora vector swa attention image- model-draft
hf-repo-draft template jinja"""


def state_key(name: str, plan: Plan, folder: Path) -> str:
    """Returns a name for all that must be the same for a saved state to fit a launch."""
    flags = [flag for flag in plan.flags if any(word in flag.name for word in _WORDS.split())]
    named = [part for flag in flags for value in flag.values for part in value.split(",")]
    variables = {key: value for key, value in plan.model.env.items() if key.startswith("LLAMA_")}
    return fingerprint(
        (name, plan.profile.identity, plan.binary.identity, bool(plan.draft)),
        sorted((flag.name, flag.values) for flag in flags),
        [_identity(folder, text) for text in (*named, *variables.values())],
        variables,
    )


def _identity(folder: Path, text: str) -> str | None:
    """Returns a name for the content of the file that a flag's value names.

    An adapter can be replaced under its old name, which may have a scale after it.
    """
    for name in (text, text.rpartition(":")[0]):
        with suppress(OSError, ValueError):
            if (folder / name).is_file():
                return file_identity(folder / name)
    return None
