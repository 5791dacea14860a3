"""A running server, as the commands that talk to one see it."""

from dataclasses import dataclass
from typing import Any

import httpx

from llama_gateway.config.values import Address
from llama_gateway.errors import ConfigError, GatewayError


@dataclass(frozen=True)
class Remote:
    """A running server's address, with the key for it."""

    url: str
    key: str | None

    @classmethod
    def find(
        cls, url: str | None, key: str | None, config: str | None, *, admin: bool = False
    ) -> "Remote":
        if url:
            root = url.rstrip("/").removesuffix("/v1")
            return cls(root if "://" in root else f"http://{root}", key)
        from llama_gateway.config.loading import ConfigSource

        settings = ConfigSource.choose(config).load()
        # A key from the config goes only to the config's own address.
        keys = (settings.admin_keys if admin else ()) + settings.api_keys
        return cls(settings.listen.url, key or next(iter(keys), None))

    @property
    def is_local(self) -> bool:
        return Address(httpx.URL(self.url).host, 0).is_loopback

    def client(self, timeout: float | None) -> httpx.Client:
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        try:
            return httpx.Client(
                base_url=self.url, headers=headers, timeout=timeout, trust_env=not self.is_local
            )
        except (httpx.InvalidURL, ValueError):
            raise ConfigError("The URL or the key has characters that HTTP cannot carry.") from None

    def is_gateway(self) -> bool:
        """Whether one is running there. It may refuse the key, and still be one."""
        try:
            with self.client(timeout=5) as client:
                response = client.get("/admin/status")
            return "config_error" in response.text or (
                response.status_code in (401, 403) and "x-request-id" in response.headers
            )
        except httpx.HTTPError:
            return False

    def ask(self, path: str, body: object = None, *, wait: float | None = 600) -> Any:
        try:
            with self.client(timeout=10 if body is None else wait) as client:
                response = client.get(path) if body is None else client.post(path, json=body)
            if response.status_code in (401, 403):
                raise GatewayError(
                    f"{self.url} refused {path} (HTTP {response.status_code}). Give a key that it "
                    "takes with --api-key, or in LLAMA_GATEWAY_API_KEY."
                )
            if (
                response.is_error
                and path.startswith("/admin/")
                and "x-request-id" in response.headers
            ):
                raise GatewayError(response.json()["error"]["message"])
            return response.raise_for_status().json()
        except httpx.TransportError:
            raise GatewayError(
                f"Nothing answers at {self.url}. Run `llama-gateway serve`, or give --url."
            ) from None
        except (httpx.HTTPError, ValueError, KeyError):
            raise GatewayError(
                f"{self.url} does not answer {path} as expected. Check --url."
            ) from None
