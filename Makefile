# A thin front for the presets in CMakePresets.json. Dependencies come from one of:
#   make LIBTORCH=/path/to/libtorch   that LibTorch, and the system's tools
#   micromamba, mamba or conda        environment.yml, installed into .deps/
#   neither                           PyTorch's wheel in .venv/, and the system's compiler

CONDA_TOOL := $(shell command -v micromamba || command -v mamba || command -v conda)

ifdef LIBTORCH
PRESET := own-libtorch
else ifneq ($(CONDA_TOOL)$(wildcard .deps),)
PRESET := conda
DEPS := .deps/installed.yml
export PATH := $(CURDIR)/.deps/bin:$(PATH)
else
PRESET := own-libtorch
DEPS := .venv/installed.txt
LIBTORCH := $(CURDIR)/.venv/libtorch
export PATH := $(CURDIR)/.venv/bin:$(PATH)
endif
export LIBTORCH
# The Python packages that tokenize. They go only into an environment that `make` has made.
TEXT_DEPS := $(if $(DEPS),$(dir $(DEPS))text.txt)

# Through env, since make looks for a bare command on the PATH that it was started with.
RUN := env
PIP := $(RUN) python -m pip install --quiet --root-user-action ignore --requirement
BUILD := $(RUN) cmake --build --preset $(PRESET) --target

.PHONY: tessera demo test oracles parity real-weights fuzz bench lint format clean
.PHONY: test-hosts test-asan test-tsan soak
.PHONY: test-install install check-cuda gpu-check gpu-pack test-simulated-gpus
.NOTPARALLEL:

tessera: build/build.ninja
	$(BUILD) tessera_cli

demo: tessera $(TEXT_DEPS)
	cat README.md docs/*.md > build/demo.txt
	build/bin/tessera train --data build/demo.txt --dp-shard 2 --tp 2 --steps 150

test: build/build.ninja $(TEXT_DEPS)
	$(BUILD) all
	$(RUN) ctest --preset $(PRESET)

# Needs root, for network namespaces.
test-hosts: build/build.ninja
	$(BUILD) hosts_tests
	$(RUN) build/bin/hosts_tests

test-asan: $(DEPS)
	$(RUN) cmake --preset asan
	$(RUN) cmake --build --preset asan
	$(RUN) ctest --preset asan

test-tsan: $(DEPS)
	$(RUN) cmake --preset tsan
	$(RUN) cmake --build --preset tsan
	build/tsan/bin/shm_threads

soak: tessera
	$(BUILD) soak
	for ranks in 2 3 8; do build/bin/tessera run -n $$ranks build/bin/soak shm 1000000 || exit; done
	build/bin/tessera run -n 2 build/bin/soak training 5000
	build/bin/tessera run -n 2 build/bin/soak large 2300000000

oracles: $(TEXT_DEPS)
	$(PIP) tests/parity/requirements.txt

parity: build/build.ninja oracles
	$(BUILD) tessera_cli generate check_exports
	$(RUN) python -m unittest discover --verbose -s tests/parity -p '*_test.py'

real-weights: build/build.ninja oracles
	$(BUILD) tessera_cli generate write_logits
	$(RUN) python tests/parity/real_weights.py

FUZZ_SECONDS ?= 20
fuzz: build/build.ninja
	$(BUILD) npy_fuzzer safetensors_fuzzer pt2_fuzzer
	for format in npy safetensors pt2; do \
	  mkdir -p build/corpus/$$format && \
	  build/bin/$${format}_fuzzer -max_total_time=$(FUZZ_SECONDS) -artifact_prefix=build/ \
	    build/corpus/$$format tests/fuzz/$${format}_seeds || exit; \
	done

test-install: build/build.ninja
	$(BUILD) tessera_cli tessera_testing
	tests/consumer/check $(ARGS)

install: build/build.ninja
	$(BUILD) tessera_cli tessera_testing
	$(RUN) cmake --install build $(if $(PREFIX),--prefix "$(PREFIX)")

check-cuda:
	scripts/check-cuda $(ARGS)

gpu-check:
	scripts/gpu-check $(ARGS)

gpu-pack:
	scripts/gpu-pack

test-simulated-gpus: build/build.ninja
	$(BUILD) all
	TESSERA_TEST_SIMULATES_GPUS=1 SECONDS_ALLOWED=3600 BIN=build/bin scripts/gpu-check suites

# Peers that only the benchmarks need. They stay apart from the build's own environment.
PEERS := build/peers/python/installed.txt
ifneq ($(CONDA_TOOL),)
PEERS += build/peers/llama-cpp/installed.yml
endif

bench: build/build.ninja oracles $(PEERS)
	$(BUILD) tessera_benchmarks
	$(RUN) python benchmarks/compare.py build/bin $(ARGS)

lint: build/build.ninja
	$(BUILD) tessera_pch tessera_unoptimised_pch
	scripts/lint

format: $(DEPS)
	git ls-files -co --exclude-standard '*.h' '*.cpp' '*.cu' | xargs clang-format -i
	$(RUN) ruff format --quiet .

clean:
	rm -rf build

build/build.ninja: $(DEPS)
	$(RUN) cmake --preset $(PRESET)

.deps/installed.yml: environment.yml
	scripts/install-deps $< "$(CURDIR)/.deps"

.venv/installed.txt: requirements.txt
	scripts/install-deps $< "$(CURDIR)/.venv"

build/peers/python/installed.txt: benchmarks/requirements.txt $(DEPS)
	rm -rf $(@D)
	$(PIP) $< --target $(@D)
	cp $< $@

build/peers/llama-cpp/installed.yml: benchmarks/llama-cpp.yml
	scripts/install-deps $< "$(CURDIR)/$(@D)"

%/text.txt: training/data/requirements.txt $(DEPS)
	$(PIP) $<
	cp $< $@
