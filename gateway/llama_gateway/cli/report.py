"""What `check` tells about one model."""

from typing import Any

from llama_gateway.catalog.profile import resolve_profile
from llama_gateway.config.settings import Settings
from llama_gateway.engine.probe import probe_facts
from llama_gateway.errors import ConfigError, GatewayError
from llama_gateway.launch.advice import blockers, warnings
from llama_gateway.launch.architectures import architecture_problem
from llama_gateway.launch.preparation import check_values


def report_on(name: str, settings: Settings) -> dict[str, Any]:
    report: dict[str, Any] = {"argv": [], "notes": [], "warnings": [], "errors": [], "memory": None}
    model = settings.models[name]
    try:
        profile = resolve_profile(model, settings.folder, download=False)
        facts = probe_facts(settings, model, profile)
        plan = facts.plan(facts.remembered())
        report |= {"argv": plan.argv, "notes": list(plan.notes), "warnings": warnings(plan)}
        report["errors"] = [*blockers(plan), *filter(None, [architecture_problem(plan)])]
        if facts.remembered().steps:
            report["notes"].append(f"To forget what is remembered, delete {facts.learned_file}")
        if need := plan.need:
            present = {"vram": plan.hardware.vram, "ram": plan.hardware.ram}
            report["memory"] = vars(need) | {"total": need.total} | present
        check_values(plan, settings.folder)
    except GatewayError as error:
        key = "args" if isinstance(error, ConfigError) else "model"
        report["errors"].append(f"{settings.locate('models', name, key)}: {error}")
    return report
