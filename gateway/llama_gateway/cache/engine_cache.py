"""The parts of the cache that belong to one running engine."""

from dataclasses import dataclass

from llama_gateway.cache.disk_folder import DiskFolder
from llama_gateway.cache.engine_ram import EngineRam
from llama_gateway.cache.file_stores import DiskFiles, FileStore
from llama_gateway.cache.files import StoredState
from llama_gateway.cache.ram_files import RamFiles
from llama_gateway.cache.saver import Saver
from llama_gateway.cache.slots import Slots


@dataclass(frozen=True)
class EngineCache:
    """The slots of one engine, with every store from which they can be filled."""

    slots: Slots
    engine_ram: EngineRam
    ram: RamFiles | None
    disk: DiskFiles
    disk_folder: DiskFolder
    saver: Saver

    @property
    def ram_files(self) -> list[StoredState]:
        return list(self.ram.states) if self.ram else []

    def store_of(self, file: StoredState) -> FileStore:
        return self.ram if self.ram and file.path.parent != self.disk_folder.path else self.disk
