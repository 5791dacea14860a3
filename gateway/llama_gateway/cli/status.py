import json

from llama_gateway.cli import options


def status(
    url: options.Url = None,
    api_key: options.ApiKey = None,
    config: options.Config = None,
    as_json: options.Json = False,
) -> None:
    """Show the models, queue and speeds of a running gateway."""
    from llama_gateway.cli.remote import Remote
    from llama_gateway.cli.tables import print_table

    report = Remote.find(url, api_key, config, admin=True).ask("/admin/status")
    if as_json:
        print(json.dumps(report, indent=2))
        return
    rows = [
        {
            "model": name,
            **{key: model[key] for key in ("state", "pid", "context", "running", "queued")},
            "tok/s": model["tokens_per_second"],
            "drafts accepted": _share(model["tokens"], "accepted", "drafted"),
            "cache reuse": _share(model["tokens"], "cached", "prompt"),
            "restarts": model["restarts"],
        }
        for name, model in report["models"].items()
    ]
    print_table(rows)
    for name, model in report["models"].items():
        if model["last_error"]:
            print(f"\nLast error of {name}: {model['last_error']}")
    if report["config_error"]:
        print(f"\nThe last reload was refused: {report['config_error']}")


def _share(tokens: dict[str, int], part: str, whole: str) -> str | None:
    return f"{tokens[part] / tokens[whole]:.0%}" if tokens.get(whole) else None
