PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

.PHONY: run test test-clients test-deploy lint bench soak lock

run: .venv/.runtime
	@exec $(BIN)/llama-gateway serve $(ARGS)

test: .venv/.dev
	$(BIN)/pytest -n 2 $(ARGS)

test-clients: .venv/.dev .tools/clients/.installed
	unshare --net --map-root-user sh -c 'ip link set lo up && exec $(BIN)/pytest -m clients $(ARGS)'

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict gateway
	$(BIN)/lint-imports

lock: .venv/.dev
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --extra dev \
		--no-header --no-annotate --output-file constraints.txt pyproject.toml $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Python 3.11 or newer is needed. Name one: make PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing llama-gateway into .venv"
	@$(PIP) -e .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing llama-gateway and its test tools into .venv"
	@$(PIP) -e '.[dev]'
	@touch $@ .venv/.runtime

# Hermes shares its environment with the gateway's wheel, which proves that the two fit together.
.tools/clients/.installed: pyproject.toml $(shell find gateway configs -type f -not -name "*.pyc") | .venv/.dev
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .tools/clients/hermes
	$(BIN)/uv pip install --quiet --python .tools/clients/hermes hermes-agent==0.19.0 .
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .tools/clients/lightrag
	$(BIN)/uv pip install --quiet --python .tools/clients/lightrag lightrag-hku==1.5.7 openai
	npm install --silent --prefix .tools/clients --ignore-scripts --no-audit --no-fund \
		--no-package-lock @continuedev/cli@1.5.47 @continuedev/openai-adapters@1.37.0
	$(BIN)/python -m tests.support.resources
	@touch $@
