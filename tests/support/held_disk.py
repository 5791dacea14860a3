"""Makes the real engine wait, as for a busy disk, whenever it opens a slot file to write it."""

import shutil
import subprocess
from contextlib import contextmanager

import pytest

SOURCE = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define HELD(name) FILE *name(const char *path, const char *mode) { \\
  FILE *(*real)(const char *, const char *) = dlsym(RTLD_NEXT, #name); \\
  if (mode[0] == 'w' && strstr(path, ".slot") && !access(GATE, F_OK)) { \\
    fclose(real(WAITING, "w")); \\
    while (!access(GATE, F_OK)) usleep(10000); \\
  } \\
  return real(path, mode); }

HELD(fopen)
HELD(fopen64)
"""


class HeldDisk:
    def __init__(self, folder):
        if not shutil.which("cc"):
            pytest.skip("needs a C compiler")
        self._gate, self._waiting, library = (folder / n for n in ("gate", "waiting", "held.so"))
        names = [f'-DGATE="{self._gate}"', f'-DWAITING="{self._waiting}"']
        command = ["cc", "-shared", "-fPIC", *names, "-o", library, "-x", "c", "-", "-ldl"]
        subprocess.run(command, input=SOURCE, text=True, check=True)
        self.variables = {"LD_PRELOAD": str(library)}

    @property
    def is_waited_for(self):
        return self._waiting.exists()

    @contextmanager
    def holding(self):
        self._waiting.unlink(missing_ok=True)
        self._gate.touch()
        try:
            yield
        finally:
            self._gate.unlink()
