"""Which llama-server runs. It blocks, for a long time if it has to install one."""

from contextlib import suppress
from pathlib import Path

from llama_gateway.config.settings import Settings
from llama_gateway.errors import SetupError
from llama_gateway.launch.binary import inspect_binary
from llama_gateway.launch.builds import setbacks, store
from llama_gateway.launch.builds.choice import this_machine
from llama_gateway.programs import find_program


def engine_on_path(state_dir: Path) -> Path | None:
    """Returns `llama-server` or `llama` on PATH."""
    if found := find_program("llama-server"):
        return Path(found).absolute()
    if found := find_program("llama"):
        with suppress(SetupError):  # Other programs have this name too.
            return inspect_binary(Path(found).absolute(), state_dir).path
    return None


def present_engine(settings: Settings) -> Path | None:
    """Returns the `engine` key, else a chosen build, else one on PATH, else one from a
    first start.
    """
    if path := store.with_chosen_engine(settings).engine or engine_on_path(settings.state_dir):
        return path
    build = store.active_build()
    return build.path if build else None


def notice_on_engine(settings: Settings) -> str | None:
    """Says why the default model's engine is a slower one, if that is known without running it."""
    path = settings.models[settings.main_model].engine or present_engine(settings)
    return setbacks.notice_on(path) if path else None


def find_engine(settings: Settings) -> Path:
    """Returns the engine to run. If there is none, it installs the best one for this machine."""
    if path := present_engine(settings):
        return path
    with store.installing():
        # Another process may have been quicker.
        return (store.active_build() or _install_best(settings)).path


def replace_build(settings: Settings, engine: Path) -> bool:
    """Moves on from a build that cannot use the card. Returns False if it was the user's choice."""
    from llama_gateway.launch.builds.install import discard

    build = store.active_build()
    if not build or build.path != engine or store.chosen_name() or settings.engine:
        return False
    with store.installing():
        note_wrong_build(build)
        if (other := _install_best(settings)) != build:
            discard(build)
    return other != build


def note_wrong_build(build: store.Build) -> None:
    """Remembers that a build cannot use the card, so that it is passed over."""
    reason = (
        f"{build.name} has no code that this card and its driver can run. Update the driver, and "
        "run `llama-gateway engine update`."
    )
    setbacks.remember(this_machine(), setbacks.Setback(subject=build.name, reason=reason))


def _install_best(settings: Settings) -> store.Build:
    from llama_gateway.launch.builds.install import install_fallback, install_release

    try:
        build = install_release(settings, None, None)
    except SetupError as error:
        failed = [one.subject for one in setbacks.known(this_machine())]
        has_cuda_failed = any(name.endswith("-conda-cuda") for name in failed)
        build = install_fallback(error, "vulkan" if has_cuda_failed else None)
    store.activate(build, is_chosen=False)
    return build
