import os
import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from llama_gateway.cli import options
from llama_gateway.errors import ConfigError

# Beyond the grace period: saving the warm cache, and then stopping the engines.
_STOPPING_TIME = 60
# What tells the gateway where things are. A unit does not inherit the shell's variables.
_CARRIED = re.compile(
    r"PATH|LD_LIBRARY_PATH|XDG_(CACHE|CONFIG|STATE)_HOME|(HF|HUGGINGFACE|GGML|LLAMA_GATEWAY)_\w+"
    r"|(?i:(https?|all|no)_proxy)|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE"
    r"|\w+_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|GPU_DEVICE_ORDINAL|HSA_OVERRIDE_GFX_VERSION"
    r"|VK_(ICD_FILENAMES|DRIVER_FILES)|MESA_VK_DEVICE_SELECT|ONEAPI_DEVICE_SELECTOR"
)
_UNIT = """\
[Unit]
Description=llama-gateway
StartLimitIntervalSec=0

[Service]
Type=exec
ExecStart={command}
ExecReload=/bin/sh -c 'kill -HUP $MAINPID'
{environment}
# Keys and HF_TOKEN go in this file, as NAME=value lines.
EnvironmentFile=-{secrets}
Restart=on-failure
RestartSec=5
# SIGTERM goes to the gateway alone, so that it can finish requests and save its cache.
KillMode=mixed
TimeoutStopSec={stop_time}
# An engine that the kernel kills for memory is restarted by the gateway.
OOMPolicy=continue
LimitMEMLOCK=infinity
LimitNOFILE=65536

[Install]
WantedBy=default.target
"""


def service(
    install: Annotated[bool, typer.Option("--install", help="Write it for systemd.")] = False,
    config: options.Config = None,
) -> None:
    """Print, or install, a systemd user unit."""
    from llama_gateway.config.loading import ConfigSource, user_config_path

    source = ConfigSource.choose(config)
    settings, secrets = source.load(), user_config_path().with_name("service.env")
    carried = sorted(filter(_CARRIED.fullmatch, os.environ))
    if withheld := list(filter(_is_secret, carried)):
        notice = f"Keys are not written into the unit. Put {', '.join(withheld)} in {secrets}."
        print(notice, file=sys.stderr)
    names = [name for name in carried if name not in withheld]
    words = [sys.executable, "-P", "-m", "llama_gateway", "serve", "--config", str(source.file)]
    unit = _UNIT.format(
        command=" ".join(_quoted(word).replace("$", "$$") for word in words),
        environment="\n".join(f"Environment={_quoted(f'{n}={os.environ[n]}')}" for n in names),
        secrets=str(secrets).replace("%", "%%"),
        stop_time=round(settings.shutdown_grace) + _STOPPING_TIME,
    )
    if install:
        _install(unit)
    else:
        print(unit, end="")


def _is_secret(name: str) -> bool:
    has_password = re.search(r"[^/\s]*:[^/\s]*@", os.environ[name]) and name != "PATH"
    return bool("KEY" in name or name.endswith("TOKEN") or has_password)


def _quoted(word: str) -> str:
    escapes = {"\\": "\\\\", '"': '\\"', "%": "%%", "\n": "\\n"}
    return f'"{word.translate(str.maketrans(escapes))}"'


def _install(unit: str) -> None:
    from llama_gateway.state import write_atomically

    if sys.platform != "linux":
        raise ConfigError(
            "systemd is for Linux. Have your service manager run `llama-gateway serve`."
        )
    folder = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    path = folder / "systemd/user/llama-gateway.service"
    try:
        if path.exists() and path.read_text() != unit:
            print(f"The old unit is now {path.replace(path.with_suffix('.bak'))}")
        write_atomically(path, unit.encode())
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None
    print(f"Wrote {path}. Start it now, and at every boot, with:\n")
    print("  systemctl --user daemon-reload")
    print("  systemctl --user enable --now llama-gateway")
    print("  loginctl enable-linger")
