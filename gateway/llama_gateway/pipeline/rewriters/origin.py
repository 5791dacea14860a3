"""Where a request comes from, as the rewriters need to know it."""

from dataclasses import dataclass

from llama_gateway.catalog.profile import Profile
from llama_gateway.config.settings import ModelSettings
from llama_gateway.pool.model import Model
from llama_gateway.shaping.side_requests import Side


@dataclass(frozen=True)
class Origin:
    """Whose request it is, and for which model."""

    owner: str
    session: str
    model: Model
    profile: Profile
    side: Side | None

    @property
    def keys(self) -> ModelSettings:
        return self.model.keys
