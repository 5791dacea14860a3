import json
import re
from pathlib import Path

import jsonschema
import pytest
from ruamel.yaml import YAML

from llama_gateway.config.loading import ConfigSource
from llama_gateway.config.recipes import recipes
from llama_gateway.config.schema import config_schema
from llama_gateway.config.settings import Limits, ModelSettings, Settings

ROOT = Path(__file__).parents[2]
SHIPPED = json.loads((ROOT / "configs/schema.json").read_text())
PAGES = {page.name: page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
EXAMPLES = [
    block for text in PAGES.values() for block in re.findall(r"```yaml\n(.*?)```", text, re.DOTALL)
]


def test_shipped_schema_is_current():
    assert json.loads(config_schema()) == SHIPPED, "run `make schema`"


@pytest.mark.parametrize(
    "text",
    [*(path.read_text() for path in recipes().values()), *EXAMPLES],
    ids=lambda text: str(len(text)),
)
def test_recipes_and_the_manuals_examples_load_and_pass_the_schema(tmp_path, text):
    jsonschema.validate(YAML(typ="safe").load(text), SHIPPED)
    (tmp_path / "c.yaml").write_text(text)
    assert ConfigSource(tmp_path / "c.yaml").load().models


def test_schema_catches_a_misspelt_key():
    with pytest.raises(jsonschema.ValidationError, match="contxt"):
        jsonschema.validate({"models": {"m": {"model": "m.gguf", "contxt": 1}}}, SHIPPED)


def test_manual_has_every_key():
    keys = {*Settings.model_fields, *ModelSettings.model_fields, *Limits.model_fields}
    assert {key for key in keys if f"`{key}`" not in PAGES["configuration.md"]} == set()
