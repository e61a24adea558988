PYTHON ?= python3
BIN := .venv/bin
DEMO ?= demo
MANIFEST ?= $(DEMO)/train.jsonl

.PHONY: demo test lint docs benchmark

demo: .venv/.base
	@test "$(MANIFEST)" != "$(DEMO)/train.jsonl" || $(BIN)/python tools/make_demo_corpus.py "$(MANIFEST)"
	$(BIN)/shardio pack "$(MANIFEST)" "$(DEMO)/corpus" --overwrite
	$(BIN)/shardio info "$(DEMO)/corpus"
	OMP_NUM_THREADS=1 $(BIN)/torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 \
		--local-addr 127.0.0.1 tools/train_ctc.py "$(DEMO)/corpus"

test: .venv/.dev
	$(BIN)/pytest -n 2 --dist worksteal

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.dev
	$(BIN)/python tools/generate_references.py

benchmark: .venv/.dev .venv/peers
	PYTHONPATH=.venv/peers TQDM_DISABLE=1 $(BIN)/python -m benchmarks $(SECTIONS)

.venv/peers: benchmarks/requirements.txt | $(BIN)/python
	rm -rf $@
	$(BIN)/pip install --quiet --no-deps --target $@ --requirement $<

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	@touch $@

# uv installs these gigabytes several times faster than pip.
.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable ".[dev]"
	@touch $@ .venv/.base
