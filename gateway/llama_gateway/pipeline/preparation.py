"""From a client's request to the engine's: stored text, shaping, images and rewriting."""

from collections.abc import Callable
from dataclasses import replace

from llama_gateway.catalog.profile import Profile
from llama_gateway.dialects import responses
from llama_gateway.dialects.base import Dialect, Form, Writer
from llama_gateway.dialects.request_body import LARGE_BODY
from llama_gateway.dialects.responses_compaction import TRIGGER, has_trigger
from llama_gateway.dialects.responses_writer import ResponsesWriter
from llama_gateway.dialects.wire import Json
from llama_gateway.errors import InvalidRequest
from llama_gateway.pipeline.call import Call
from llama_gateway.pipeline.images import inline_images
from llama_gateway.pipeline.rewriters.origin import Origin
from llama_gateway.pipeline.rewriters.rewriting import Rewriting
from llama_gateway.pipeline.rewriters.stored_responses import StoredResponses
from llama_gateway.pipeline.rewriters.thread_tools import keep_threads_tools
from llama_gateway.pool.model import Model
from llama_gateway.pool.pool import Pool
from llama_gateway.shaping.names import Target
from llama_gateway.shaping.shape import shape
from llama_gateway.shaping.shaped import Shaped
from llama_gateway.shaping.side_requests import TREATMENTS, side_of
from llama_gateway.threads import in_thread


class Preparation:
    """Turns one client's request into the engine's.

    It is made before the request queues, since it gives a side request its priority.
    """

    def __init__(self, pool: Pool, call: Call, dialect: Dialect, target: Target) -> None:
        self._pool, self._call, self._dialect, self._target = pool, call, dialect, target
        self._keys = keys = pool.settings.models[target.model]
        self._owner = call.owner((*pool.settings.api_keys, *pool.settings.admin_keys))
        self._responses = StoredResponses(pool.texts, self._owner, target.model)
        is_chat = dialect.form is Form.CHAT
        self._side = side_of(call.body.look()) if keys.side_requests and is_chat else None
        if self._side:
            priority, mode = TREATMENTS[self._side]
            if not call.priority and target.alias.priority == "normal":
                call.record.priority = priority
            self._target = replace(target, mode=mode or target.mode)
            call.record.adjust({"side-request": f"It is treated as an agent's {self._side}."})

    async def prepare(self, model: Model, profile: Profile) -> Shaped:
        """Returns the request as the engine would be sent it."""
        return (await self.rewrite(await self.shape(model, profile), model, profile)).request

    async def shape(
        self, model: Model, profile: Profile, on_request: Callable[[Json], None] = lambda _: None
    ) -> Shaped:
        """Returns the request in the engine's terms. `on_request` sees it if it is sound."""
        pool, call, keys = self._pool, self._call, model.keys
        if self._dialect in (responses.RESPONSES, responses.COMPACT):
            await keep_threads_tools(call, pool.thread_tools, pool.settings, keys)
            await self._add_stored_input()
        context = model.supervisor.context

        def work() -> Shaped:
            request = call.body.take()
            shaped = shape(request, self._dialect, self._target, keys, profile, context)
            on_request(request)
            return shaped

        is_large = call.body.has_many_values or call.arrival.size > LARGE_BODY
        shaped = await in_thread(work) if is_large else work()
        call.record.mode = shaped.mode
        call.record.adjust(shaped.adjustments)
        return await inline_images(
            shaped, pool.settings, call.arrival.size, has_projector=bool(profile.projector)
        )

    async def rewrite(self, shaped: Shaped, model: Model, profile: Profile) -> Rewriting:
        """Finds a request's conversation, and rewrites the request from it."""
        call = self._call
        origin = Origin(self._owner, call.session, model, profile, self._side)
        rewriting = Rewriting(self._pool.memories, origin, shaped)
        await rewriting.rewrite()
        call.record.adjust(rewriting.request.adjustments)
        return rewriting

    def remember(self, rewriting: Rewriting, reply: Json | None, writer: Writer) -> None:
        """Keeps what later requests may need, once this one has ended."""
        record, keys = self._call.record, self._keys
        rewriting.remember(reply, record.tokens["prompt"])
        if isinstance(writer, ResponsesWriter) and record.status == 200 and self._is_stored:
            self._responses.keep(writer.result(), may_write=keys.warm_cache)

    @property
    def _is_stored(self) -> bool:
        is_wanted = self._call.body.options.get("store") is not False
        return is_wanted and self._keys.remember_replies and self._dialect is responses.RESPONSES

    async def _add_stored_input(self) -> None:
        body = self._call.body
        request = body.look()
        if request.get("previous_response_id") and not self._keys.remember_replies:
            problem = "This model has `remember_replies: false`. Send the whole conversation."
            raise InvalidRequest(problem, param="previous_response_id")
        if items := await self._responses.whole_input(request, is_kept=self._is_stored):
            body.added["input"] = items
        if self._dialect is responses.COMPACT and not has_trigger(
            given := items or request.get("input")
        ):
            given = [{"role": "user", "content": given}] if isinstance(given, str) else given
            body.added["input"] = [*given, TRIGGER] if isinstance(given, list) and given else given
