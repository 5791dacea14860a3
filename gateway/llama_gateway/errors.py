"""Every error that the gateway raises on purpose."""

from typing import Any


class GatewayError(Exception):
    """An error whose message names the cause and the remedy."""


class ConfigError(GatewayError):
    """Settings or flags that cannot work."""


class SetupError(GatewayError):
    """An engine or a model file that cannot be had."""


class HubUnavailable(SetupError):
    """The hub refused, or was out of reach."""


class DownloadCancelled(SetupError):
    """A download that an unload or a reload has ended."""


class ReleasesUnavailable(SetupError):
    """llama.cpp's releases are out of reach, or have no build that runs here."""


class EngineLost(GatewayError):
    """The connection to an engine broke. `reached` says whether the request got there."""

    def __init__(self, *, reached: bool = True) -> None:
        super().__init__("the engine stopped answering")
        self.reached = reached


class EngineRefusal(GatewayError):
    """An engine's own error. It is only ever the cause of an `ApiError`."""

    def __init__(self, status: int, error: object) -> None:
        self.status = status
        self.details: dict[str, Any] = error if isinstance(error, dict) else {"message": error}
        super().__init__(self.details.get("message") or f"HTTP {status}")


class ApiError(GatewayError):
    """An error that a client is sent, in its dialect."""

    status = 500
    code = "internal_error"

    def __init__(
        self,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        status: int | None = None,
    ) -> None:
        super().__init__(message)
        self.param = param
        self.code = code or self.code
        self.status = status or self.status


class InvalidRequest(ApiError):
    """The client's mistake."""

    status = 400
    code = "invalid_request"


class ContextOverflow(InvalidRequest):
    """A prompt that is longer than the context."""

    code = "context_length_exceeded"

    def __init__(
        self,
        limit: int,
        tokens: int,
        param: str = "messages",
        *,
        at_least: bool = False,
        remedy: str | None = None,
    ) -> None:
        remedy = remedy or "raise the model's `context`"
        # Hermes and Continue recognise this wording, and read the limit from it.
        super().__init__(
            f"This model's maximum context length is {limit} tokens, but the prompt has "
            f"{tokens} tokens{' or more' if at_least else ''}. Shorten it, or {remedy}.",
            param=param,
        )
        self.limit = limit
        self.tokens = tokens


class SchemaRefused(InvalidRequest):
    """A schema that the engine cannot compile."""


class NotFound(ApiError):
    """A model, a route or an id that does not exist."""

    status = 404
    code = "not_found"


class Unavailable(ApiError):
    """A request that may work if it is sent again later."""

    status = 503
    code = "unavailable"


class EngineFault(ApiError):
    """The engine failed, and the reply cannot go on."""

    status = 502
    code = "engine_error"
