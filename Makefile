# Each target does its own set-up. Environments and build products stay outside the checkout.

PYTHON ?= python3
TENSORFLOW ?= 2.22
# On aarch64 there is no tensorflow-cpu, and tensorflow is the build for the CPU.
CPU_PACKAGE := $(if $(filter x86_64,$(shell uname -m)),tensorflow-cpu,tensorflow)
TENSORFLOW_PACKAGE ?= $(CPU_PACKAGE)
SUPPORTED := 2.21 2.22
SEED ?= 1
PREFIX ?= /usr/local
LIBDIR ?= lib
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/tfwire
# Two builds of TensorFlow cannot share an environment.
ENV := $(CACHE)/env-tf$(TENSORFLOW)$(if $(filter-out $(CPU_PACKAGE),$(TENSORFLOW_PACKAGE)),-gpu)

export CACHE PYTHON
export CARGO_TARGET_DIR ?= $(CACHE)/target
export PATH := $(ENV)/bin:$(PATH):$(HOME)/.cargo/bin:$(CACHE)/bazel/bin:$(CACHE)/buildifier/bin:$(CACHE)/compose/bin:$(CACHE)/fuzz/bin:$(CACHE)/semver/bin
export UCX_NET_DEVICES := lo

PIP := $(ENV)/bin/pip --disable-pip-version-check -q
SOURCES = git ls-files --cached --others --exclude-standard

.NOTPARALLEL:
.PHONY: demo install dist crates test test-rust test-python test-full test-gpu-wheel faults lint format headers interface bench
.PHONY: demo-setup test-setup full-setup

demo: demo-setup
	$(PIP) install .
	$(ENV)/bin/tfwire demo

install:
	$(PYTHON) -B python/tfwire_build install --prefix '$(PREFIX)' --libdir '$(LIBDIR)' --destdir '$(DESTDIR)'

dist:
	for version in $(SUPPORTED); do $(MAKE) demo-setup TENSORFLOW=$$version TENSORFLOW_PACKAGE=$(CPU_PACKAGE) || exit; done
	scripts/dist.sh $(SUPPORTED:%=$(CACHE)/env-tf%/bin/python)

crates:
	scripts/crates.sh

test: test-rust test-python

test-rust: test-setup
	cargo test --locked --workspace
	transports/mpi/test.sh openmpi
	tests/guest/test.sh verbs gdr pool yama

test-python: test-setup
	@# Link-time optimisation would take minutes. The slow checks install with it.
	CARGO_PROFILE_RELEASE_LTO=off $(PIP) install --no-build-isolation .
	$(ENV)/bin/pytest -n 2 -m "not slow"

test-full: export PLOTS = $(CACHE)
test-full: full-setup test faults bench
	cargo test --locked --workspace --lib in_100_000_schedules -- --ignored
	cargo test --locked --workspace --test bindings
	transports/mpi/test.sh mpich
	tests/guest/test.sh ucx endpoint
	tests/guest/faults.sh --seed $(SEED)
	$(ENV)/bin/python scripts/rust_interface.py
	cargo test --locked --workspace --all-features --test endpoint -- plugins:: ranking:: every_size
	tests/sanitize.sh
	scripts/fuzz.sh 10
	buildifier -mode=check -lint=warn -warnings=-canonical-repository,-external-path *.bazel bazel/*
	$(ENV)/bin/pytest -m slow
	$(MAKE) test-gpu-wheel TENSORFLOW_PACKAGE=tensorflow
	$(MAKE) test-python TENSORFLOW=2.21
	tests/guest/tensorflow.sh $(ENV)/bin/python

# With TENSORFLOW_PACKAGE=tensorflow. Of NVIDIA's packages it needs only NCCL, the headers and ptxas.
test-gpu-wheel: test-setup
	$(PIP) install --no-deps nvidia-nccl-cu12 nvidia-cuda-runtime-cu12 nvidia-cuda-nvcc-cu12
	CARGO_PROFILE_RELEASE_LTO=off $(PIP) install --no-build-isolation .
	$(ENV)/bin/pytest -m slow tests/test_gpu_wheel.py

faults: test-setup
	cargo test --locked --workspace --test faults -- --faults 1000 --seed $(SEED)

lint: test-setup
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo clippy --locked --workspace --test '*' -- -D warnings
	$(ENV)/bin/ruff format --check --no-cache .
	$(ENV)/bin/ruff check --no-cache .
	$(ENV)/bin/mypy --cache-dir $(CACHE)/mypy
	$(SOURCES) '*.c' '*.cc' '*.h' ':!ffi/include' | xargs $(ENV)/bin/clang-format --dry-run --Werror
	$(SOURCES) '*.sh' .ci/run configure | xargs $(ENV)/bin/shellcheck

format: test-setup
	cargo fmt --all
	$(ENV)/bin/ruff check --no-cache --fix-only .
	$(ENV)/bin/ruff format --no-cache .
	$(SOURCES) '*.c' '*.cc' '*.h' ':!ffi/include' | xargs $(ENV)/bin/clang-format -i

headers:
	UPDATE_HEADERS=1 cargo test --locked -p tfwire-ffi --test headers
	UPDATE_HEADERS=1 cargo test --locked -p tfwire-python --test bindings

interface: test-setup
	$(PIP) install .
	$(ENV)/bin/python scripts/interface.py --update

bench: test-setup
	@scripts/require.sh bench
	$(PIP) install .
	$(ENV)/bin/python benches/report.py
	$(ENV)/bin/python benches/parameter_server.py
	$(ENV)/bin/python benches/all_reduce.py $(TORCH_PYTHON)
	$(ENV)/bin/python benches/all_reduce.py --long
	$(ENV)/bin/python benches/collectives.py
	cargo bench --locked -p tfwire-collectives --bench all_reduce
	cargo run --locked --release -p tfwire-bench --bin peers
	benches/link.sh
	benches/transports.sh
	$(ENV)/bin/python -m tfwire run -n 2 benches/timeline.py
	$(ENV)/bin/python benches/elastic.py
	$(ENV)/bin/python benches/streams.py
	$(ENV)/bin/python benches/embedding.py

demo-setup:
	@scripts/require.sh demo
	@test -x $(ENV)/bin/pip || $(PYTHON) -m venv $(ENV)
	$(PIP) install '$(TENSORFLOW_PACKAGE)==$(TENSORFLOW).*'

test-setup: demo-setup
	@scripts/require.sh test
	$(PIP) install -r requirements-dev.txt
	@# It would pull in a second TensorFlow.
	$(PIP) install --no-deps 'tf-keras==$(TENSORFLOW).*'
	@# It asks for PyTorch, and runs without.
	$(PIP) install --no-deps tensorcom==0.1.0

full-setup: test-setup
	@scripts/require.sh full
	$(PIP) install kubernetes-validate
