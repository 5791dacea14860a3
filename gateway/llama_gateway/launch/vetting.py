"""Whether a new config's models can work, found out before a working one makes way. It blocks."""

from llama_gateway.catalog import hub
from llama_gateway.catalog.profile import resolve_profile
from llama_gateway.config.settings import ModelSettings, Settings
from llama_gateway.config.source import HubFile
from llama_gateway.errors import ConfigError, SetupError
from llama_gateway.launch.architectures import architecture_problem
from llama_gateway.launch.preparation import gather_facts, load_binary


def check_changed_models(running: Settings, settings: Settings) -> None:
    """Raises if a new config names a model that is missing, or that the engine cannot load.

    A file that was missing already does not hold up a change to something else.
    """
    for name, model in settings.models.items():
        before = running.models.get(name)
        if before and _files(before) == _files(model):
            continue
        try:
            _check(model, settings)
        except SetupError as error:
            raise ConfigError(f"{settings.locate('models', name, 'model')}: {error}") from error


def _files(model: ModelSettings) -> object:
    return model.model, model.mmproj, model.engine


def _check(model: ModelSettings, settings: Settings) -> None:
    for source, projector in ((model.model, False), (model.mmproj, True)):
        if not isinstance(source, HubFile) or model.starter_fallback:
            continue
        if not hub.find_cached(source, projector=projector):
            hub.find_remote(source, projector=projector)
    profile = resolve_profile(model, settings.folder, download=False)
    facts = gather_facts(settings, model, profile, load_binary(settings, model))
    if problem := architecture_problem(facts.plan(facts.remembered())):
        raise SetupError(problem)
