"""Runs in Hermes's environment: its side tasks, with the config in HERMES_HOME."""

import asyncio
import json
import sys

from agent.context_compressor import ContextCompressor
from agent.model_metadata import get_model_context_length
from agent.title_generator import generate_title
from hermes_cli.goals import judge_goal
from PIL import Image
from tools.approval import _smart_approve
from tools.vision_tools import vision_analyze_tool

base_url, key, model = sys.argv[1:]
Image.new("RGB", (640, 480), "blue").save("picture.png")
compressor = ContextCompressor(
    model, quiet_mode=True, base_url=base_url, api_key=key, provider="custom"
)
turns = [{"role": "user", "content": "Mend it."}, {"role": "assistant", "content": "Mended."}]
results = {
    "context": get_model_context_length(model, base_url, key, provider="custom"),
    "approval": _smart_approve("echo [approve]", "prints a word"),
    "title": generate_title("What is a llama?", "A camelid."),
    "goal": judge_goal("Greet me", "Hello!")[0],
    "vision": json.loads(asyncio.run(vision_analyze_tool("picture.png", "What is it?")))[
        "analysis"
    ],
    "compression": compressor._generate_summary(turns),
}
print(json.dumps(results))
