# Needs only Python and make: uv is fetched into .tools/ when it is not on the PATH.
# So is Python 3.14, from conda-forge, when uv can neither find nor download that version.
PYTHON ?= python3
UV := $(or $(shell uv --version >/dev/null 2>&1 && command -v uv),.tools/bin/uv)
RUN := $(UV) run --locked --all-extras
export PATH := $(PATH):$(CURDIR)/.tools/python/bin
# Without cached bytecode, each test process would compile the tests and the pytest plugins again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo install test test-interpreted test-ui lint benchmark codec python

demo: codec
	$(RUN) xfer demo $(ARGS)

# Installs the `xfer` command. Add extras as in `make install EXTRAS=search,gcs`.
install: python
	$(UV) tool install --reinstall --python 3.14 ".$(if $(EXTRAS),[$(EXTRAS)])"

test: codec
	$(RUN) python -m compileall -q xfer_assets
	$(RUN) pytest -n 3 --dist loadgroup --no-loadscope-reorder $(ARGS)

test-interpreted: python
	XFER_CODEC=interpreted $(RUN) pytest xfer_assets_tests/codec xfer_assets_tests/formats $(ARGS)

# Needs chromium on the PATH. With XFER_SCREENSHOTS=directory, it saves a screenshot of each page.
test-ui: codec
	$(RUN) --group ui pytest xfer_assets_tests/ui $(ARGS)

lint: python
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports

benchmark: codec
	$(RUN) python -m benchmarks $(ARGS)

# Compiles the codec into the user's cache, if its sources changed. Without a C compiler it only warns.
codec: python
	$(RUN) python -m xfer_assets.codec.compiler

python: | $(UV)
	@$(UV) run --no-project --python 3.14 python -c "" || { \
		echo "Installing Python 3.14 from conda-forge into .tools/python"; \
		$(UV) run --no-project --python $(PYTHON) --with $$(grep -o 'py-rattler==[0-9.]*' pyproject.toml) \
		python -c "import asyncio, rattler; \
		records = asyncio.run(rattler.solve(['conda-forge'], ['python 3.14.* *_cp314'], \
		virtual_packages=rattler.VirtualPackage.detect())); \
		asyncio.run(rattler.install(records, '$(CURDIR)/.tools/python', show_progress=False))"; }

.tools/bin/uv:
	$(PYTHON) -m pip install --quiet --target .tools uv || \
		{ $(PYTHON) -m venv .tools && .tools/bin/pip install --quiet uv; }
