"""Tools, the choice among them, and response formats, in the forms that the engine enforces."""

from llama_gateway.dialects.fields import as_object, as_objects, as_text, function_tool, wrong
from llama_gateway.dialects.wire import Json
from llama_gateway.errors import InvalidRequest
from llama_gateway.shaping.draft import Draft
from llama_gateway.shaping.schemas import outline, relax
from llama_gateway.shaping.shaped import Shaped

_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_CHOICES = {"auto": "auto", "none": "none", "required": "required", "any": "required"}


def repair_tools(draft: Draft) -> None:
    body, repairs = draft.body, draft.adjustments
    given = as_objects(body.pop("tools", None), "tools")
    choice = body.pop("tool_choice", None)
    if (functions := as_objects(body.pop("functions", None), "functions")) and not given:
        given = [{"type": "function", "function": function} for function in functions]
        choice = body.pop("function_call", None)
        repairs["functions-as-tools"] = "The engine reads only `tools`."
    tools = [
        tool for i, entry in enumerate(given) if (tool := _tool(entry, f"tools[{i}]", repairs))
    ]
    if isinstance(choice, dict):
        tools, choice = _chosen(tools, choice)
        repairs["tool-choice"] = "The engine ignores a named tool, so only that tool is offered."
    elif choice is not None and as_text(choice, "tool_choice") not in _CHOICES:
        raise wrong("tool_choice", "auto, none, required, or an object that names a tool")
    if tools:
        body["tools"] = tools
        if choice:
            body["tool_choice"] = _CHOICES[choice]


def _tool(tool: Json, param: str, repairs: dict[str, str]) -> Json | None:
    kind = tool.get("type") or "function"
    if kind == "custom":
        source = as_object(tool.get("custom", tool), f"{param}.custom") | {"parameters": _FREE_TEXT}
        repairs["custom-tool"] = "A free-text tool became a function with one parameter, `input`."
    elif kind == "function":
        source = as_object(tool.get("function"), f"{param}.function")
    else:
        repairs["hosted-tool-dropped"] = "A tool that only the API's own servers run was left out."
        return None
    as_text(source.get("name"), f"{param}.function.name")
    as_text(source.get("description"), f"{param}.function.description", "")
    parameters = as_object(source.get("parameters"), f"{param}.function.parameters")
    if (relaxed := relax(parameters)) != parameters:
        repairs["tool-schema"] = "Rules that the engine's grammar cannot compile became hints."
    return function_tool(source, relaxed)


def _chosen(tools: list[Json], choice: Json) -> tuple[list[Json], str]:
    allowed = as_object(choice.get("allowed_tools", choice), "tool_choice")
    names = [
        as_object(entry.get("function") or entry.get("custom") or entry, "tool_choice").get("name")
        for entry in as_objects(allowed.get("tools", [choice]), "tool_choice")
    ]
    if not (offered := [tool for tool in tools if tool["function"]["name"] in names]):
        raise InvalidRequest("`tool_choice` names no function in `tools`.", param="tool_choice")
    return offered, "auto" if allowed.get("mode") == "auto" else "required"


def outline_tools(shaped: Shaped) -> Shaped | None:
    """After the engine has refused a tool's schema all the same. None the second time."""
    if "tools" not in shaped.options or "tool-schema-outlined" in shaped.adjustments:
        return None
    functions = [tool["function"] for tool in shaped.options["tools"]]
    return shaped.with_options(
        {"tools": [function_tool(f, outline(f["parameters"])) for f in functions]},
        {"tool-schema-outlined": "Only the parameters' types are enforced."},
    )


def repair_response_format(draft: Draft) -> None:
    form = as_object(draft.body.get("response_format"), "response_format")
    if form.get("type") == "json_object" and not form.get("schema"):
        draft.body["response_format"] = form | {"schema": {"type": "object"}}
    elif form.get("type") == "json_schema" and "schema" in form and not form.get("json_schema"):
        draft.body["response_format"] = {"type": "json_schema", "json_schema": form}
    else:
        return
    draft.adjustments["json-enforced"] = "The engine would not have enforced the format as given."
