"""Moves to disk what stopped engines left in RAM. It needs no engine, and it blocks."""

import time
from collections.abc import Callable
from contextlib import suppress

from llama_gateway.cache import ram_folder, retention
from llama_gateway.cache.disk_folder import DiskFolder, NoRoom
from llama_gateway.cache.files import StoredState
from llama_gateway.cache.speeds import DISK_SAVE_GUESS
from llama_gateway.config.settings import Settings


def move_to_disk(
    disk: DiskFolder,
    settings: Callable[[], Settings],
    on_written: Callable[[str, int], None],
    on_problem: Callable[[str, str], None],
) -> None:
    """Empties every RAM folder that no running engine has. The callbacks get the model's name."""

    def is_enabled(model: str) -> bool:
        return model in settings().models and settings().models[model].warm_cache

    for folder in ram_folder.abandoned(settings().ram_dir, settings().state_dir):
        try:
            for file in _latest_turns(folder.read_states()):
                try:
                    if is_enabled(file.model) and _is_worth_saving(file, disk):
                        on_written(file.model, disk.copy_in(file))
                        if not is_enabled(file.model):
                            disk.remove_model(file.model, None)
                except (NoRoom, OSError) as error:
                    disk.note_evicted(file)
                    on_problem(file.model, str(error))
        finally:
            folder.remove()


def discard(settings: Settings) -> None:
    """Removes those folders unsaved, for a gateway that must stop at once."""
    for folder in ram_folder.abandoned(settings.ram_dir, settings.state_dir):
        with suppress(OSError):
            folder.remove()


def _latest_turns(files: list[StoredState]) -> list[StoredState]:
    """Returns the last file of each conversation, the most valuable first."""
    latest = [f for f in files if not any(o.replaces(f) and o.used > f.used for o in files)]
    return sorted(latest, key=lambda f: -retention.retention_score(f, f.tokens, time.time()))


def _is_worth_saving(file: StoredState, disk: DiskFolder) -> bool:
    if file.tokens < retention.MIN_DISK_TOKENS:
        return False
    unsaved = retention.unsaved_tokens(file, disk.states(file.key))
    seconds = file.thinned_size() / DISK_SAVE_GUESS
    return retention.is_worth_saving(file, unsaved, file.read_speed, seconds)
