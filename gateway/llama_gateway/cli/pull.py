"""The command `pull`."""

from llama_gateway.cli import options


def pull(flags: options.Flags = None, config: options.Config = None) -> None:
    """Download the engine and the models ahead of time."""
    from llama_gateway.catalog.profile import resolve_profile
    from llama_gateway.cli.sources import choose_config
    from llama_gateway.launch.preparation import check_flags, load_binary
    from llama_gateway.telemetry.logs import configure_logging

    settings = choose_config(config, flags or ()).load()
    configure_logging(settings.log_format)
    for path in dict.fromkeys(load_binary(settings, m).path for m in settings.models.values()):
        print(f"engine: {path}")
    check_flags(settings)
    for name, model in settings.models.items():
        for file in resolve_profile(model, settings.folder, download=True).files:
            print(f"{name}: {file}")
