from pathlib import Path

import pytest


@pytest.fixture(scope="module", autouse=True)
def only_loopback():
    interfaces = {
        line.split(":")[0].strip() for line in Path("/proc/net/dev").read_text().splitlines()[2:]
    }
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    assert "lo" in interfaces and not routes, "run these with `make test-clients`"
