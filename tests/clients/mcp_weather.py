"""An MCP server on standard input with one tool, which is the one that the tiny model calls."""

import json
import sys

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "get_weather", "description": "The weather.", "inputSchema": SCHEMA}

for line in sys.stdin:
    request = json.loads(line)
    given = request.get("params") or {}
    result = {}
    if request.get("method") == "initialize":
        result = {
            "protocolVersion": given["protocolVersion"],
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "weather", "version": "1"},
        }
    elif request.get("method") == "tools/list":
        result = {"tools": [TOOL | {"annotations": {"readOnlyHint": True}}]}
    elif request.get("method") == "tools/call":
        with open(sys.argv[1], "a") as calls:  # noqa: PTH123
            print(json.dumps(given["arguments"]), file=calls)
        result = {"content": [{"type": "text", "text": "Sunny"}]}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
