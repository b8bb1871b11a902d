# The emulated GPU, and the checks of the CUDA sources. The Makefile at the root includes this.
CUDA := $(TARGET)/cuda/nvidia/cu13
EMULATOR := $(TARGET)/emulator
CUDA_SOURCES := $(wildcard kernels/cuda/*.cu)
EMULATOR_SOURCES := $(wildcard kernels/emulator/*.cc)
HEADERS := $(wildcard kernels/cuda/*.cuh kernels/emulator/*.h)
EMULATOR_FLAGS := -std=c++20 -Wall -Wextra -Werror -Wno-unknown-pragmas -isystem $(CUDA)/include \
	-DDEVICE_HEADER='"$(CURDIR)/kernels/emulator/device.h"' \
	-DREVISION=$(firstword $(shell cat kernels/emulator/device.h kernels/emulator/nvrtc.cc | cksum))

.PHONY: emulator run-emulated test-cuda test-cuda-ucx gpu-budget bench-host gpu-report test-gpu-report lint-cuda

emulator:
	@bash scripts/setup.sh cuda
	@$(MAKE) --no-print-directory -j2 $(EMULATOR)/check

run-emulated: build emulator
	LD_LIBRARY_PATH=$(EMULATOR) exec $(TARGET)/release/baton up --device cuda \
		--model tests/fixtures/models/dsv4-tiny-agent --cache-tokens 16384 --max-running 8 $(ARGS)

test-cuda: emulator
	$(EMULATOR)/check
	cargo build --locked --workspace --all-targets
	PATH="$(CUDA)/bin:$$PATH" LD_LIBRARY_PATH=$(CUDA)/lib \
		cargo test --locked --workspace --lib -- --ignored --show-output cuda::compiled::
	LD_LIBRARY_PATH=$(EMULATOR) cargo test --locked --workspace --lib -- --ignored cuda::tests::
	LD_LIBRARY_PATH=$(EMULATOR) \
		cargo test --locked --workspace --test cluster -- --ignored --show-output cuda::

# Before 1.19, UCX does not find a CUDA context by itself.
test-cuda-ucx: emulator $(TARGET)/ucx/1.18 $(TARGET)/ucx/1.22
	cargo build --locked --workspace --all-targets
	LD_LIBRARY_PATH=$(EMULATOR) CUDA_AWARE_UCX=$(TARGET)/ucx \
		cargo test --locked --workspace --test cluster -- --ignored cuda_aware_ucx::

gpu-budget: emulator
	cargo build --locked --workspace --all-targets
	PATH="$(CUDA)/bin:$$PATH" LD_LIBRARY_PATH=$(CUDA)/lib \
		$(TARGET)/debug/examples/gpu_budget $(TARGET)/gpu-budget.json

bench-host: emulator
	cargo build --locked --release --workspace --example host_overhead
	LD_LIBRARY_PATH=$(EMULATOR) EMULATED_EXECUTION=none EMULATED_CARD_MB=97887 EMULATED_SMS=188 \
		$(TARGET)/release/examples/host_overhead --model tests/fixtures/shapes/dsv4-flash \
		--load-format dummy --device cuda --tp 4 --skip-self-test true $(ARGS)

gpu-report: build
	cargo build --locked --release --workspace --example gpu_goldens
	bash scripts/gpu-report/build.sh $(TARGET)

test-gpu-report: gpu-report emulator
	bash scripts/gpu-report/check.sh $(TARGET)

lint-cuda: $(TARGET)/cuda/requirements.txt
	clang-format-14 --dry-run --Werror $(CUDA_SOURCES) $(EMULATOR_SOURCES) $(HEADERS)
	printf '%s\n' $(EMULATOR_SOURCES) | xargs -P2 -I% clang-tidy-14 --quiet % -- $(EMULATOR_FLAGS)
	bash scripts/tidy-kernels.sh

$(TARGET)/cuda/requirements.txt: scripts/requirements/cuda.txt
	test -x $(VENV)/bin/pip || python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --upgrade --target $(@D) --requirement $<
	cp $< $@

$(TARGET)/ucx/%:
	$(call FROM_CONDA_FORGE,ucx=$*)

$(EMULATOR)/%.o: kernels/emulator/%.cc $(HEADERS) $(TARGET)/cuda/requirements.txt
	@mkdir -p $(@D)
	$(CXX) $(EMULATOR_FLAGS) -O3 -march=x86-64-v3 -U_FORTIFY_SOURCE -fPIC -fno-semantic-interposition \
		-fno-strict-aliasing -fcf-protection=none -mno-red-zone -c $< -o $@

# One library stands in for four.
$(EMULATOR)/libcuda.so: $(filter-out %/check.o,$(EMULATOR_SOURCES:kernels/emulator/%.cc=$(EMULATOR)/%.o))
	$(CXX) -shared -Wl,-soname,libcuda.so.1,-z,nodelete $^ -o $@
	for name in libcuda.so.1 libnvrtc.so libnccl.so.2 libnvidia-ml.so.1; do ln -sf libcuda.so $(@D)/$$name; done

$(EMULATOR)/check: $(EMULATOR)/check.o $(EMULATOR)/libcuda.so
	$(CXX) $^ -Wl,-rpath,$(@D) -o $@
