# Each target sets up .venv itself. For a small CPU-only torch, see docs/install.md.
PYTHON ?= python3
BIN := .venv/bin
PACKAGES := app evaluation feeds models schemas storage streams

.PHONY: demo test check chaos bench

demo: .venv/.run
	$(BIN)/periop demo $(ARGS)

test: .venv/.dev
	$(BIN)/pytest $(ARGS)

chaos: .venv/.dev
	$(BIN)/python tests/chaos $(ARGS)

bench: .venv/.dev
	$(BIN)/python tests/bench $(ARGS)

# mypy finds packages by folder, so it is shown the checkout under the name that it installs as.
check: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	scratch=$$(mktemp -d) && ln -s "$(CURDIR)" $$scratch/periop && cd $$scratch && \
	"$(CURDIR)/$(BIN)/mypy" --config-file periop/pyproject.toml --cache-dir periop/.mypy_cache \
		$(PACKAGES:%=-p periop.%); status=$$?; rm -r $$scratch; exit $$status

# Where Python already has torch, pip reuses it. Otherwise uv installs everything, which is much quicker.
HAS_TORCH = $(shell $(PYTHON) -c 'from importlib.util import find_spec; print(find_spec("torch") and 1 or "")')
INSTALL = $(if $(HAS_TORCH),$(BIN)/pip install,$(BIN)/uv pip install --python $(BIN)/python) --quiet

$(BIN)/uv:
	$(PYTHON) -m venv $(if $(HAS_TORCH),--system-site-packages) .venv
	$(BIN)/pip install --quiet --disable-pip-version-check uv

.venv/.run: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable '.[dev]'
	touch $@ .venv/.run
