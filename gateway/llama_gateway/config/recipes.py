"""The configs that ship with the gateway."""

import re
from pathlib import Path

STARTER = "starter"


def recipes() -> dict[str, Path]:
    """Returns the path of each recipe, by its name."""
    package = Path(__file__).resolve().parents[1]
    installed = package / "recipes"
    folder = installed if installed.is_dir() else package.parents[1] / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def download_size(recipe: str) -> str:
    """Returns the size of a recipe's download, as its heading states it."""
    stated = re.search(r"^# Download: (.*?)\.?$", recipe, re.MULTILINE)
    return stated[1] if stated else "the model"
