"""The hub's standard cache on disk, which its own client and the engine share."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from llama_gateway.config.source import HubFile
from llama_gateway.stored import read_record, write_record


class Resolved(BaseModel, frozen=True):
    """The files that one name was found to stand for."""

    commit: str
    files: list[str]
    draft: str | None = None


class Names(BaseModel):
    """What each name of one repository was found to mean. It goes on meaning that."""

    version: Literal[1] = 1
    names: dict[str, Resolved] = {}


def root() -> Path:
    """Returns the folder into which files are downloaded."""
    from huggingface_hub import constants

    return Path(os.environ.get("LLAMA_CACHE") or constants.HF_HUB_CACHE).expanduser().absolute()


def _roots() -> list[Path]:
    from huggingface_hub import constants

    return list(dict.fromkeys([root(), Path(constants.HF_HUB_CACHE)]))


def folder_of(repo: str, under: Path | None = None) -> Path:
    return (under or root()) / f"models--{repo.replace('/', '--')}"


def snapshots(repo: str) -> dict[Path, list[str]]:
    """Returns each snapshot of a repository with its complete GGUF files, newest first."""
    found = [path for under in _roots() for path in folder_of(repo, under).glob("snapshots/*")]
    return {
        path: [f.relative_to(path).as_posix() for f in path.rglob("*.gguf") if f.exists()]
        for path in sorted(found, key=os.path.getmtime, reverse=True)
    }


def paths_of(repo: str, commit: str, names: list[str]) -> list[Path]:
    """Returns the paths of a commit's files if all of them are here, and otherwise none."""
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
    """Stores what a name stands for, so that it needs no network from now on."""
    names = known_names(source.repo) | {key_of(source, projector): resolved}
    write_record(folder_of(source.repo) / "llama-gateway.json", Names(names=names))


def link(blob: Path, path: Path) -> None:
    """Puts a downloaded blob into its snapshot."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    try:
        path.symlink_to(os.path.relpath(blob, path.parent))
    except OSError:  # Windows allows links only to developers.
        blob.replace(path)


def protect(snapshot: Path, revision: str | None) -> None:
    """Gives a snapshot a reference, without which `hf cache prune` would delete it.

    One of our own is needed, since the hub's tools move `main` while a name keeps its file.
    """
    refs = snapshot.parent.parent / "refs"
    names = [f"llama-gateway/{snapshot.name[:12]}", revision or "main"]
    with suppress(OSError):  # The cache may be read-only.
        for name in names:
            if name != snapshot.name and not (refs / name).exists():
                (refs / name).parent.mkdir(parents=True, exist_ok=True)
                (refs / name).write_text(snapshot.name)


def snapshot_of(path: Path) -> Path | None:
    """Returns the snapshot that holds a file, if the file lies in a hub's cache."""
    for folder in path.parents:
        if folder.parent.name == "snapshots" and folder.parents[1].name.startswith("models--"):
            return folder
    return None


def delete(path: Path) -> None:
    """Deletes a model's file. In a hub's cache, the hub's library frees what no other file uses."""
    from huggingface_hub import scan_cache_dir

    if snapshot := snapshot_of(path):
        cache = scan_cache_dir(snapshot.parents[2])
        for revision in (revision for repo in cache.repos for revision in repo.revisions):
            for file in revision.files:
                if file.file_path == path.parent.resolve() / path.name:
                    is_last = len(revision.files) == 1
                    whole = cache.delete_revisions(revision.commit_hash) if is_last else None
                    (whole or cache.delete_files(file)).execute()
    path.unlink(missing_ok=True)
