"""The hub's standard cache on disk, which its own client and the engine share."""

import os
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from llama_gateway.config.source import HubFile
from llama_gateway.state import read_record, write_record


class Resolved(BaseModel, frozen=True):
    commit: str
    files: list[str]
    draft: str | None = None


class Names(BaseModel):
    """What each name of one repository was found to mean. It goes on meaning that."""

    version: Literal[1] = 1
    names: dict[str, Resolved] = {}


def root() -> Path:
    from huggingface_hub import constants

    return Path(os.environ.get("LLAMA_CACHE") or constants.HF_HUB_CACHE).expanduser().absolute()


def _roots() -> list[Path]:
    from huggingface_hub import constants

    return list(dict.fromkeys([root(), Path(constants.HF_HUB_CACHE)]))


def folder_of(repo: str, under: Path | None = None) -> Path:
    return (under or root()) / f"models--{repo.replace('/', '--')}"


def snapshots(repo: str) -> dict[Path, list[str]]:
    """Newest first. A snapshot lists a file only once it is complete."""
    found = [path for under in _roots() for path in folder_of(repo, under).glob("snapshots/*")]
    return {
        path: [f.relative_to(path).as_posix() for f in path.rglob("*.gguf") if f.exists()]
        for path in sorted(found, key=os.path.getmtime, reverse=True)
    }


def paths_of(repo: str, commit: str, names: list[str]) -> list[Path]:
    """If all of them are here."""
    for under in _roots():
        paths = [folder_of(repo, under) / "snapshots" / commit / name for name in names]
        if all(map(Path.exists, paths)):
            return paths
    return []


def known_names(repo: str) -> dict[str, Resolved]:
    return (read_record(folder_of(repo) / "llama-gateway.json", Names) or Names()).names


def key_of(source: HubFile, projector: bool) -> str:
    return f"{source}{' projector' if projector else ''}"


def remember(source: HubFile, projector: bool, resolved: Resolved) -> None:
    names = known_names(source.repo) | {key_of(source, projector): resolved}
    write_record(folder_of(source.repo) / "llama-gateway.json", Names(names=names))


def link(blob: Path, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    try:
        path.symlink_to(os.path.relpath(blob, path.parent))
    except OSError:  # Windows allows links only to developers.
        blob.replace(path)


def delete(path: Path) -> None:
    """Any model file. In the cache, its blob goes with its last link."""
    blob = path.resolve()
    repo, is_link = blob.parent.parent, path.is_symlink()
    path.unlink(missing_ok=True)
    is_cached = is_link and repo.name.startswith("models--") and blob.parent.name == "blobs"
    if is_cached and all(other.resolve() != blob for other in repo.glob("snapshots/**/*")):
        blob.unlink(missing_ok=True)
