import pytest

from llama_gateway.engine.refusals import translate_refusal
from llama_gateway.errors import EngineRefusal


@pytest.mark.parametrize(
    ("message", "status", "param"),
    [
        ("Failed to parse tools: Unsupported tool type", 400, "tools"),
        ("image input is not supported", 400, "messages"),
        ("[json.exception.type_error.302] type must be number", 400, None),
        ("Failed to parse input at pos 5: an image must be", 502, None),
        ("Compute error.", 502, None),
    ],
)
def test_engines_500_is_the_clients_fault_only_when_it_is(message, status, param):
    error = translate_refusal(EngineRefusal(500, {"message": message}), 4096)
    assert (error.status, error.param) == (status, param)
