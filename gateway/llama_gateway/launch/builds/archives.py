"""Unpacks a build's archive, and nothing outside its folder."""

import tarfile
import zipfile
import zlib
from pathlib import Path, PureWindowsPath

from llama_gateway.catalog.hub import require_space
from llama_gateway.errors import SetupError


def unpack(archive: Path, folder: Path) -> None:
    try:
        if archive.suffix.lower() == ".zip":
            with zipfile.ZipFile(archive) as packed:
                _check(archive, folder, packed.namelist(), [m.file_size for m in packed.filelist])
                packed.extractall(folder)
        else:
            _unpack_tar(archive, folder)
    except (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error, KeyError):
        problem = f"{archive.name} is not a whole .tar.gz or .zip archive. Download it again."
        raise SetupError(problem) from None


def _unpack_tar(archive: Path, folder: Path) -> None:
    with tarfile.open(archive) as packed:
        members = [member for member in packed.getmembers() if not member.isdev()]
        paths = [path for member in members for path in (member.name, member.linkname)]
        _check(archive, folder, paths, [member.size for member in members])
        for member in members:
            member.mode = member.mode & 0o755 | 0o600
        # Debian 12's Python has no filters, so the checks above do not rely on one.
        packed.extraction_filter = getattr(tarfile, "data_filter", None)
        packed.extractall(folder, members)


def _check(archive: Path, folder: Path, paths: list[str], sizes: list[int]) -> None:
    """Raises unless every path stays inside the folder, and the disk has room.

    Where no name or link leads upwards, no chain of them does.
    """
    for path in map(PureWindowsPath, paths):  # It knows both kinds of slash.
        if path.anchor or ".." in path.parts:
            raise SetupError(
                f"{archive.name} holds a path that leads out of its folder, so it is not "
                "installed. Take one of llama.cpp's own releases."
            )
    require_space(folder, sum(sizes), "set XDG_CACHE_HOME")
