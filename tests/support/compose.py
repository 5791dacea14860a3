"""Installs conda-forge's docker-compose into the given folder. Debian 12's is too old."""

import asyncio
import sys

import rattler


async def install(prefix):
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(
        ["conda-forge"], ["docker-compose >=2.23"], virtual_packages=machine
    )
    await rattler.install(records, prefix, show_progress=False)


asyncio.run(install(sys.argv[1]))
