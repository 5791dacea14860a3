"""Which llama-server runs. It blocks, for a long time if it has to install one."""

import shutil
from contextlib import suppress
from pathlib import Path

from llama_gateway.config.settings import Settings
from llama_gateway.errors import SetupError
from llama_gateway.launch.binary import inspect_binary
from llama_gateway.launch.builds import store


def engine_on_path(state_dir: Path) -> Path | None:
    if found := shutil.which("llama-server"):
        return Path(found).absolute()
    if found := shutil.which("llama"):
        with suppress(SetupError):  # Other programs have this name too.
            return inspect_binary(Path(found).absolute(), state_dir).path
    return None


def present_engine(settings: Settings) -> Path | None:
    """The `engine` key, else a chosen build, else one on PATH, else one from a first start."""
    if path := store.with_chosen_engine(settings).engine or engine_on_path(settings.state_dir):
        return path
    build = store.active_build()
    return build.path if build else None


def find_engine(settings: Settings) -> Path:
    if path := present_engine(settings):
        return path
    from llama_gateway.launch.builds.install import install_fallback, install_release

    with store.installing():
        if not (build := store.active_build()):  # Another process may have been quicker.
            try:
                build = install_release(settings, None, None)
            except SetupError as error:
                build = install_fallback(error)
            store.activate(build, is_chosen=False)
    return build.path
