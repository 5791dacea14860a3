"""Runs in Hermes's environment: what it makes of each error reply given on standard input."""

import json
import sys

import httpx
import openai
from agent.auxiliary_client import _is_connection_error, _is_payment_error, _is_rate_limit_error
from agent.error_classifier import classify_api_error
from agent.model_metadata import parse_context_limit_from_error

client = openai.OpenAI(base_url="http://127.0.0.1/v1", api_key="unused")
verdicts = {}
for name, (status, body) in json.load(sys.stdin).items():
    response = httpx.Response(status, json=body, request=httpx.Request("POST", client.base_url))
    error = client._make_status_error_from_response(response)
    verdicts[name] = {
        "reason": classify_api_error(error, provider="custom").reason.value,
        "leaves": any(
            f(error) for f in (_is_connection_error, _is_payment_error, _is_rate_limit_error)
        ),
        "limit": parse_context_limit_from_error(str(error)),
    }
print(json.dumps(verdicts))
