"""One model's view of the settings, which follows reloads."""

from llama_gateway.config.settings import ModelSettings, Settings


class ModelConfig:
    """The settings that apply to one model, which a reload replaces."""

    def __init__(self, name: str, settings: Settings) -> None:
        self.name = name
        self._settings = settings

    @property
    def settings(self) -> Settings:
        return self._settings

    @property
    def keys(self) -> ModelSettings:
        return self._settings.models[self.name]

    def follow(self, settings: Settings) -> None:
        self._settings = settings
