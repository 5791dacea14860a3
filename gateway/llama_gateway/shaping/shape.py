"""From the client's request to the engine's, as a function of the request and the model."""

from llama_gateway.catalog.profile import Profile
from llama_gateway.config.settings import ModelSettings
from llama_gateway.dialects.base import Dialect, Form
from llama_gateway.dialects.fields import wrong
from llama_gateway.dialects.wire import Json
from llama_gateway.shaping.history import repair_history
from llama_gateway.shaping.limits import apply_budget, apply_limit, apply_width, take_limit
from llama_gateway.shaping.names import Target
from llama_gateway.shaping.prompts import keep_reasoning_out, translate_fim
from llama_gateway.shaping.sampling import apply_sampling, apply_template_kwargs
from llama_gateway.shaping.shaped import Shaped
from llama_gateway.shaping.thinking import choose_mode
from llama_gateway.shaping.tools import repair_response_format, repair_tools


def shape(
    request: Json,
    dialect: Dialect,
    target: Target,
    model: ModelSettings,
    profile: Profile,
    context: int,
) -> Shaped:
    body = {key: value for key, value in dialect.read(request).items() if value is not None}
    if not isinstance(body.get("stream", False), bool):
        raise wrong("stream", "true or false")
    shaped = Shaped(body)
    own_limit = take_limit(body)
    apply_limit(shaped, own_limit, target.alias, model, context)
    apply_width(shaped, model.slots)
    if dialect.form is Form.CHAT:
        _shape_chat(shaped, target, model, profile, own_limit)
    else:
        _shape_prompt(shaped, dialect, target, profile)
    apply_sampling(shaped, target, model, profile.family, penalties=dialect.form is Form.CHAT)
    return shaped


def _shape_chat(
    shaped: Shaped, target: Target, model: ModelSettings, profile: Profile, own_limit: int | None
) -> None:
    repair_history(shaped, profile.traits)
    repair_tools(shaped)
    repair_response_format(shaped)
    decision = choose_mode(shaped.body, target, model, own_limit)
    shaped.mode, shaped.thinking, shaped.sources["thinking"] = decision
    apply_template_kwargs(shaped, target, model, profile.family)
    prefill = shaped.prefill
    if shaped.thinking and prefill and prefill["content"] and not prefill.get("reasoning_content"):
        # The prompt is the same either way, but older builds refuse a prefill with thinking on.
        shaped.body["chat_template_kwargs"]["enable_thinking"] = shaped.thinking = False
        shaped.adjustments["prefill-skips-thinking"] = "The answer has begun already."
    apply_budget(shaped, model)


def _shape_prompt(shaped: Shaped, dialect: Dialect, target: Target, profile: Profile) -> None:
    prompt = shaped.body.get(dialect.prompt_field)
    if not isinstance(prompt, str | list | dict) or (
        not prompt and dialect.prompt_field == "prompt"
    ):
        raise wrong(dialect.prompt_field, "a string, or an array of tokens, and not empty")
    shaped.mode = target.mode or "instruct"
    translate_fim(shaped, profile.header.code_markers if profile.header else frozenset())
    keep_reasoning_out(shaped, profile.traits)
