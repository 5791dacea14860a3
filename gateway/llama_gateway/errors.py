"""Every error that the gateway raises on purpose.

GatewayError              its message names the cause and the remedy
├── ConfigError           settings or flags that cannot work
├── SetupError            an engine or a model file that cannot be had
│   ├── HubUnavailable    the hub refused, or was out of reach
│   ├── DownloadCancelled
│   └── ReleasesUnavailable
├── EngineLost            the connection to a child broke
├── EngineRefusal         a child's own error: only ever the cause of an ApiError
└── ApiError              answered to a client, in its dialect
    ├── InvalidRequest    400
    │   ├── ContextOverflow
    │   └── SchemaRefused
    ├── NotFound          404
    ├── Unavailable       503, with Retry-After
    └── EngineFault       502
"""

from typing import Any


class GatewayError(Exception):
    pass


class ConfigError(GatewayError):
    pass


class SetupError(GatewayError):
    pass


class HubUnavailable(SetupError):
    pass


class DownloadCancelled(SetupError):
    pass


class ReleasesUnavailable(SetupError):
    """Out of reach, or with no build that runs here."""


class EngineLost(GatewayError):
    def __init__(self, *, reached: bool = True) -> None:
        super().__init__("the engine stopped answering")
        self.reached = reached


class EngineRefusal(GatewayError):
    def __init__(self, status: int, error: object) -> None:
        self.status = status
        self.details: dict[str, Any] = error if isinstance(error, dict) else {"message": error}
        super().__init__(self.details.get("message") or f"HTTP {status}")


class ApiError(GatewayError):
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
    status = 400
    code = "invalid_request"


class ContextOverflow(InvalidRequest):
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
    pass


class NotFound(ApiError):
    status = 404
    code = "not_found"


class Unavailable(ApiError):
    status = 503
    code = "unavailable"


class EngineFault(ApiError):
    status = 502
    code = "engine_error"
