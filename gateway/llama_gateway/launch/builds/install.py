"""Puts a build in place, whole or not at all. It blocks, and makes none the active one."""

import hashlib
import logging
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from llama_gateway.catalog.hub import require_space
from llama_gateway.config.settings import Settings
from llama_gateway.errors import ReleasesUnavailable, SetupError
from llama_gateway.launch.binary import inspect_binary
from llama_gateway.launch.builds import conda, store
from llama_gateway.launch.builds.archives import unpack
from llama_gateway.launch.builds.choice import conda_specs, suitable_archives, this_machine
from llama_gateway.launch.builds.releases import Release, Releases
from llama_gateway.launch.builds.store import Build
from llama_gateway.launch.hardware import read_hardware

log = logging.getLogger(__name__)


class _DoesNotRun(SetupError):
    pass


def install_release(settings: Settings, tag: str | None, backend: str | None) -> Build:
    """The first suitable one that runs and sees a GPU, or else the first that runs."""
    if not settings.releases_url:
        raise ReleasesUnavailable("`releases_url` is off.")
    releases, machine = Releases(settings.releases_url), this_machine()
    release = releases.find(tag)
    runs, problems = [], []
    for kind, name in suitable_archives([a.name for a in release.assets], machine, backend):
        try:
            build = _fetch(releases, release, kind, name, settings.state_dir)
        except _DoesNotRun as error:
            problems.append(f"\n{name}: {error}")
            continue
        runs.append(build)
        binary = inspect_binary(build.path, settings.state_dir)
        if backend or not machine.vendors or read_hardware(binary).devices:
            return build
    if runs:
        return runs[0]
    raise ReleasesUnavailable(
        f"{release.tag_name} has no {backend or ' or '.join(machine.backends)} build that runs on "
        f"this machine. Name another with --backend.{''.join(problems)}"
    )


def install_fallback(why: SetupError, backend: str | None = None) -> Build:
    build = conda.install_newest(conda_specs(this_machine(), backend))
    log.warning(
        "%s\nconda-forge's build %s stands in. It is slower, most of all with weights in RAM. For "
        "a faster one, run `llama-gateway engine update` when llama.cpp's releases can be "
        "reached, or give a downloaded archive to `llama-gateway engine install`.",
        why,
        build.name,
    )
    return build


def install_archive(archive: Path, backend: str | None, state_dir: Path) -> Build:
    with archive.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    stem = re.sub(r"^llama-|-bin(?=-)|\.(tar\.\w+|tgz|tar|zip)$", "", archive.name)
    name = re.sub(r"[^\w.]+", "-", f"{stem[:80]}-{backend or ''}-{digest[:8]}").strip("-.")
    if build := store.find_build(name):
        return build
    runtime = archive.with_name(f"cudart-{archive.name}")
    with _staging() as staging:
        return _place([archive, *filter(Path.exists, [runtime])], name, staging, state_dir)


def discard(build: Build) -> None:
    folder = store.builds_folder()
    shutil.rmtree(folder / build.path.relative_to(folder).parts[0], ignore_errors=True)


def _fetch(releases: Releases, release: Release, kind: str, name: str, state_dir: Path) -> Build:
    if build := store.find_build(own_name := f"{release.tag_name}-{kind}"):
        return build
    # CUDA's own libraries come apart, on Windows under a name without the tag.
    ending = name[name.index("-bin-") :]
    runtime = [
        a for a in release.assets if a.name.startswith("cudart-") and a.name.endswith(ending)
    ]
    assets = [*filter(None, [release.asset(name)]), *runtime[:1]]
    with _staging() as staging:
        require_space(staging, sum(asset.size for asset in assets), "set XDG_CACHE_HOME")
        log.info("Installing llama.cpp %s into %s", own_name, store.builds_folder())
        archives = [staging / Path(asset.name).name for asset in assets]
        for asset, archive in zip(assets, archives, strict=True):
            releases.download(asset, archive)
        return _place(archives, own_name, staging, state_dir)


def _place(archives: Sequence[Path], name: str, staging: Path, state_dir: Path) -> Build:
    unpack(archives[0], unpacked := staging / "build")
    if not (program := store.program_in(unpacked)):
        raise SetupError(f"{archives[0].name} holds no llama-server. Take a `-bin-` archive.")
    for extra in archives[1:]:
        unpack(extra, staging / "runtime")
        for file in [path for path in (staging / "runtime").rglob("*") if not path.is_dir()]:
            file.replace(program.parent / file.name)
    program.chmod(0o755)
    try:
        inspect_binary(program, state_dir)
    except SetupError as error:
        raise _DoesNotRun(f"This build does not run here. {error}") from None
    (unpacked / store.COMPLETE).touch()
    folder = store.builds_folder() / name
    shutil.rmtree(folder, ignore_errors=True)  # A damaged one.
    unpacked.replace(folder)
    return Build(name, folder / program.relative_to(unpacked), store.backend_in(name))


@contextmanager
def _staging() -> Iterator[Path]:
    folder = store.builds_folder() / ".staging"
    shutil.rmtree(folder, ignore_errors=True)  # What an interrupted install left.
    folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
