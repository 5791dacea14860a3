"""The configs that ship with the gateway."""

import re
from pathlib import Path

STARTER = "starter"


def recipes() -> dict[str, Path]:
    package = Path(__file__).resolve().parents[1]
    installed = package / "recipes"
    folder = installed if installed.is_dir() else package.parents[1] / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def download_size(recipe: str) -> str:
    """As the recipe's own heading states it."""
    stated = re.search(r"^# Download: (.*?)\.?$", recipe, re.MULTILINE)
    return stated[1] if stated else "the model"
