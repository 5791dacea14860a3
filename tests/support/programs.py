"""Installs conda-forge's packages into a folder. Run: python -m tests.support.programs DIR SPEC…"""

import asyncio
import os
import sys

import rattler


async def install(prefix, *specs):
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=machine)
    await rattler.install(records, prefix, show_progress=False)


asyncio.run(install(*sys.argv[1:]))
os._exit(0)  # rattler's threads now and then crash an interpreter that is shutting down.
