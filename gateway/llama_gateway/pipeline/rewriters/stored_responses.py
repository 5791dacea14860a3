"""Keeps Responses for their API key, and puts them into the requests that refer to them by id."""

import re
from typing import Any, Literal

import orjson
from pydantic import BaseModel

from llama_gateway.conversations.store import TextStore
from llama_gateway.dialects.wire import Json
from llama_gateway.errors import InvalidRequest, NotFound
from llama_gateway.stored import fingerprint

# An item's id is its kind, its response's id and its place in the output.
_ID = re.compile(r"[a-z]+_([0-9a-f]{24})\d*")
_REMEDY = (
    "It is unknown to this API key, was made with `store: false` or by another model, or has "
    "expired. Send the whole conversation in `input`."
)


class _Stored(BaseModel):
    version: Literal[1] = 1
    owner: str
    input: list[Any]
    """The whole conversation before the output, so that no record depends on another."""
    output: list[Json]


class StoredResponses:
    """The stored responses of one API key and one model."""

    def __init__(self, store: TextStore, owner: str, model: str) -> None:
        self._store, self._owner, self._model = store, owner, model
        self._input = b"[]"
        """As JSON, since a request may wait long, and parsed it takes ten times its size."""

    async def whole_input(self, request: Json, *, is_kept: bool) -> list[Any] | None:
        """Returns a request's input with what it refers to. None if it refers to nothing."""
        given = request.get("input")
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given
        items = list(items) if isinstance(items, list) else []
        references = [index for index, item in enumerate(items) if _is_reference(item)]
        outputs: dict[str, Json] = {}
        for index in references:
            if (wanted := str(items[index].get("id"))) not in outputs:
                stored = await self._load(wanted)
                outputs |= {item["id"]: item for item in (stored.output if stored else ())}
            if wanted not in outputs:
                problem = f"No item has the id {wanted[:80]!r}. {_REMEDY}"
                raise NotFound(problem, param=f"input[{index}]", code="item_not_found")
            items[index] = outputs[wanted]
        if previous := request.get("previous_response_id"):
            if not (stored := await self._load(previous)):
                raise InvalidRequest(
                    f"No response has the id {str(previous)[:80]!r}. {_REMEDY}",
                    param="previous_response_id",
                    code="previous_response_not_found",
                )
            items[:0] = [*stored.input, *stored.output]
        self._input = orjson.dumps(items) if is_kept else b"[]"
        return items if references or previous else None

    def keep(self, response: Json, *, may_write: bool) -> None:
        """Stores the response to the request that `whole_input` was given."""
        record = {"version": 1, "owner": self._owner, "output": response["output"]}
        data = orjson.dumps(record | {"input": orjson.Fragment(self._input)})
        name = self._name(response["id"].partition("_")[2])
        self._store.put(name, data, may_write=may_write)

    async def _load(self, identifier: object) -> _Stored | None:
        if not (found := _ID.fullmatch(str(identifier))):
            return None
        try:
            stored = _Stored.model_validate_json(await self._store.get(self._name(found[1])) or b"")
        except ValueError:
            return None
        return stored if stored.owner == self._owner else None

    def _name(self, response: str) -> str:
        return f"response-{fingerprint(self._model)}-{response}"


def _is_reference(item: object) -> bool:
    return isinstance(item, dict) and (
        item.get("type") == "item_reference" or item.keys() == {"id"}
    )
