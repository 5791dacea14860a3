"""Model files from the Hugging Face hub, kept in its standard cache."""

import logging
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import tenacity

from llama_gateway.catalog.header import split_parts
from llama_gateway.config.source import HubFile
from llama_gateway.errors import HubUnavailable, SetupError

DEFAULT_QUANT = "Q4_K_M"  # As llama-server's -hf chooses.
_ANSWER_TIMEOUT = 10
_BUSY_STATUSES = (429, 500, 502, 503, 504)
log = logging.getLogger(__name__)


def _status_of(error: BaseException) -> int | None:
    """The hub's client raises the errors of whichever HTTP library its release uses."""
    return getattr(getattr(error, "response", None), "status_code", None)


_patiently = tenacity.retry(
    retry=tenacity.retry_if_exception(lambda error: _status_of(error) in _BUSY_STATUSES),
    wait=tenacity.wait_exponential(multiplier=0.5),
    stop=tenacity.stop_after_attempt(4),
    reraise=True,
)


def choose_files(source: HubFile, names: Sequence[str], *, projector: bool = False) -> list[str]:
    """The files among `names` that `source` means: one, all parts of a split model, or none."""
    if source.file:
        candidates = [source.file]
    else:
        quant = re.escape(source.quant or ("F16" if projector else DEFAULT_QUANT))
        ending = re.compile(rf"(^|[-_./]){quant}(-\d{{5}}-of-\d{{5}})?\.gguf$", re.IGNORECASE)
        candidates = [name for name in _of_kind(names, projector) if ending.search(name)]
    # The shortest name is the closest: Q4_K_XL is not UD-Q4_K_XL.
    for name in sorted(candidates, key=lambda name: (len(name), name)):
        if set(parts := split_parts(name)) <= set(names):
            return parts
    return []


def _of_kind(names: Sequence[str], projector: bool) -> list[str]:
    return [n for n in names if n.endswith(".gguf") and ("mmproj" in n.lower()) == projector]


def _only_choice(source: HubFile, names: Sequence[str], projector: bool) -> list[str]:
    """A repository with a single model needs no quant named."""
    firsts = {split_parts(name)[0] for name in _of_kind(names, projector)}
    if source.file or source.quant or len(firsts) != 1:
        return []
    return choose_files(HubFile(source.repo, file=firsts.pop()), names)


def _hub_cache() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def find_cached(source: HubFile, *, projector: bool = False) -> list[Path]:
    """The files, if all are here. A snapshot lists a file only once it is complete."""
    repo = _hub_cache() / f"models--{source.repo.replace('/', '--')}"
    for snapshot in sorted(repo.glob("snapshots/*"), key=os.path.getmtime, reverse=True):
        files = [path for path in snapshot.rglob("*.gguf") if path.exists()]
        names = [path.relative_to(snapshot).as_posix() for path in files]
        chosen = choose_files(source, names, projector=projector)
        if chosen := chosen or _only_choice(source, names, projector):
            return [snapshot / name for name in chosen]
    return []


def find_remote(source: HubFile, *, projector: bool = False) -> tuple[list[str], str | None]:
    """The names of its files on the hub, and their revision."""
    from huggingface_hub import HfApi

    with _hub_errors(source.repo):
        info = _patiently(HfApi().model_info)(source.repo, timeout=_ANSWER_TIMEOUT)
    names = [file.rfilename for file in info.siblings or []]
    chosen = choose_files(source, names, projector=projector)
    if not (chosen := chosen or _only_choice(source, names, projector)):
        offered = ", ".join(name for name in names if name.endswith(".gguf")) or "none"
        raise HubUnavailable(f"{source} matches no file. The repository's GGUF files: {offered}")
    return chosen, info.sha


def fetch(source: HubFile, *, projector: bool = False) -> list[Path]:
    cached = find_cached(source, projector=projector)
    return cached or download(source.repo, *find_remote(source, projector=projector))


def download(repo: str, names: Sequence[str], revision: str | None = None) -> list[Path]:
    import huggingface_hub as hub

    from llama_gateway.catalog.progress import Progress

    with _hub_errors(repo):
        needed = sum(
            _patiently(hub.get_hf_file_metadata)(
                hub.hf_hub_url(repo, name, revision=revision), timeout=_ANSWER_TIMEOUT
            ).size
            or 0
            for name in names
            if not isinstance(hub.try_to_load_from_cache(repo, name, revision=revision), str)
        )
        if needed:
            require_space(_hub_cache(), needed, "set HF_HOME to a folder on a larger disk")
            log.info("Downloading %.2f GB from %s into %s", needed / 1e9, repo, _hub_cache())
        return [
            Path(
                _patiently(hub.hf_hub_download)(repo, name, revision=revision, tqdm_class=Progress)
            )
            for name in names
        ]


def require_space(folder: Path, needed: int, remedy: str) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if (free := shutil.disk_usage(existing).free) < needed:
        raise SetupError(
            f"{needed / 1e9:.1f} GB of disk space is needed in {folder}, and {free / 1e9:.1f} GB "
            f"is free. Free some, or {remedy}."
        )


@contextmanager
def _hub_errors(repo: str) -> Iterator[None]:
    try:
        yield
    except SetupError:
        raise
    except Exception as error:
        if (status := _status_of(error)) in _BUSY_STATUSES:
            raise HubUnavailable(f"The hub is busy (HTTP {status}). Try again later.") from None
        if status:
            raise HubUnavailable(
                f"The hub refused {repo} (HTTP {status}). Check the name, and set HF_TOKEN if "
                "the repository is private or gated."
            ) from None
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            raise SetupError(f"Cannot store {repo} in {_hub_cache()}: {error.strerror}") from None
        raise HubUnavailable(
            f"Cannot download {repo} ({type(error).__name__}). Check the network and try again."
        ) from None
