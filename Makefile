export PATH := $(PATH):$(HOME)/.cargo/bin
TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
VENV := $(TARGET)/venv

# Installs a package into the folder that is the rule's target.
define FROM_CONDA_FORGE
	@command -v micromamba >/dev/null || { echo 'This needs micromamba on the PATH.' >&2; exit 1; }
	micromamba create --quiet --yes --prefix $@ --channel conda-forge $(1) || { rm -rf $@; exit 1; }
endef

.PHONY: run build test test-clients test-namespaces test-rdma sim fuzz lint bench bench-limits bench-transfer bench-context bench-caching bench-agents

# Settings go in ARGS, as in: make run ARGS='--port 8000'
run: build
	exec $(TARGET)/release/baton up $(ARGS)

build:
	@bash scripts/setup.sh run
	cargo build --locked --release

# The cluster tests run the daemons, which `cargo test` alone does not build.
# DeepSeek's published prompt vectors are not ours to ship, so DSV4_VECTORS must name their folder.
test:
	@bash scripts/setup.sh test
	@$(MAKE) --no-print-directory $(VENV)/tests.txt
	cargo build --locked --workspace --all-targets
	cargo test --locked --workspace $(ARGS)
ifdef DSV4_VECTORS
	DSV4_VECTORS=$(abspath $(DSV4_VECTORS)) \
		cargo test --locked --workspace --test cluster -- --ignored published_vectors
endif

test-clients:
	@bash scripts/setup.sh clients
	@$(MAKE) --no-print-directory $(VENV)/tests.txt $(TARGET)/lm-eval/requirements.txt
	npm install --silent --ignore-scripts --prefix $(TARGET)/opencode \
		opencode-ai@1.19.5 @opencode-ai/plugin@1.19.3
	npm install --silent --ignore-scripts --prefix $(TARGET)/clients \
		@openai/codex@0.177.3 @anthropic-ai/claude-code@2.1.358 ai@6.0.343 zod@4.6.7 \
		@ai-sdk/anthropic@3.0.146 @ai-sdk/openai@3.0.141 @ai-sdk/openai-compatible@2.0.92
	cargo build --locked --workspace --all-targets
	cargo test --locked --workspace --test cluster -- --ignored clients::

test-namespaces:
	@bash scripts/setup.sh namespaces
	cargo build --locked --workspace --all-targets
	cargo test --locked --workspace --test cluster -- --ignored --show-output namespaces::

test-rdma: build
	bash scripts/rdma/run.sh $(TARGET)

# A million seeds, or one with its story, as in: make sim SEED=42
# A worker never frees pages that a peer may still write, so each simulated crash leaks, and
# each batch gets a process of its own.
SIM_BATCH := 20000
sim:
	for first in $$(seq 0 $(SIM_BATCH) $(if $(SEED),0,$$(($(or $(SEEDS),1000000) - 1)))); do \
		FIRST_SEED=$$first SEEDS=$(SIM_BATCH) SEED=$(SEED) cargo test --quiet --locked --release \
			--workspace --test simulation -- --nocapture no_seed || exit; \
	done

# Five minutes for each target, or as in: make fuzz FUZZ_TARGETS=audit_log FUZZ_SECONDS=20
# The parsers are safe Rust, so they need no sanitizer, and so no nightly compiler.
FUZZ_TARGETS ?= $(basename $(notdir $(wildcard fuzz/targets/*.rs)))
FUZZ_SECONDS ?= 300
fuzz:
	@bash scripts/setup.sh fuzz
	cargo install --quiet --locked --debug --root $(TARGET)/tools cargo-fuzz@0.13.2
	for name in $(FUZZ_TARGETS); do \
		$(TARGET)/tools/bin/cargo-fuzz run --sanitizer none --target-dir $(TARGET)/fuzz $$name \
			-- -max_total_time=$(FUZZ_SECONDS) -timeout=10 || exit; \
	done

lint: $(TARGET)/biome
	@bash scripts/setup.sh lint
	@$(MAKE) --no-print-directory $(VENV)/lint.txt
	cargo fmt --check
	rustfmt --check --edition 2024 fuzz/targets/*.rs
	cargo clippy --locked --workspace --all-targets -- -D warnings
	shellcheck --external-sources .ci/run $$(git ls-files '*.sh')
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(TARGET)/biome/bin/biome lint --error-on-warnings tests/clients
	@$(MAKE) --no-print-directory lint-cuda lint-deploy

# All of docs/performance.md, or parts of it, as in: make bench ARGS='router layer'
bench: build
	cargo build --locked --release --workspace --example instant_worker
	python3 bench/performance.py $(ARGS)

bench-limits: build
	cargo build --locked --release --workspace --example instant_worker
	python3 bench/limits.py $(ARGS)

bench-transfer: build
	python3 bench/transfer.py $(ARGS)

bench-caching: build
	python3 bench/caching.py
	cargo test --locked --release -p baton-router -- --ignored --nocapture time_to_place

bench-agents:
	cargo test --locked --release -p baton-engine -- --ignored --nocapture eighty_agents

bench-context: build
	python3 bench/context.py

include deploy/deploy.mk kernels/cuda.mk

$(TARGET)/biome:
	$(call FROM_CONDA_FORGE,biome=2.4)

# Apart from the other tools, since it has many requirements of its own.
$(TARGET)/lm-eval/requirements.txt: scripts/requirements/lm-eval.txt
	python3 -m venv $(@D)
	$(@D)/bin/pip install --quiet --requirement $<
	cp $< $@

$(VENV)/%.txt: scripts/requirements/%.txt
	test -x $(VENV)/bin/pip || python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --requirement $<
	cp $< $@
