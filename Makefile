PYTHON ?= python3
BIN := .venv/bin
SUITE := tests/conformance
SIMULATION := tests/elastic/test_simulation.py
OTHER_TORCH ?= 2.14.1
OTHER := build/torch-$(OTHER_TORCH)
RDMA_TESTS := $(BIN)/pytest -m rdma -p no:cacheprovider -p no:hypothesispytest tests/engine/test_links.py tests/rdma
SANITIZE := $(BIN)/python tests/long/sanitize.py
STRESS := tests/engine $(patsubst %,tests/core/test_%.py,faults one_host send_recv) \
  tests/bootstrap/test_life_cycle.py \
  tests/border/test_rails.py::test_every_sum_is_right_through_a_storm_on_both_rails
CUDA_TESTS := tests/cuda tests/gpu
CLANG ?= clang++-19
FUZZ_SECONDS ?= 120
PACKAGES := border cli engine topology vendors
NATIVE := $(shell find engine vendors -name '*.cpp' -o -name '*.hpp')
BUILD_FILES := pyproject.toml $(shell find CMakeLists.txt engine vendors -name CMakeLists.txt)

.PHONY: bench test test-abi test-gpu test-training benchmarks lint format install clean
.PHONY: compare test-elastic benchmarks-elastic test-ray test-launch test-unedited
.PHONY: test-replication test-integrations test-docs benchmarks-slow-links
.PHONY: test-sanitized test-long test-address test-thread test-fuzz test-soak test-release
.PHONY: install-cuda test-cuda test-cuda-suite
.PHONY: test-torch test-other-torch test-rdma benchmarks-gpu gpu-build gpu-wheels

bench: install
	$(BIN)/hetccl bench --vendors nvidia,amd

test: install
	$(BIN)/pytest

test-sanitized: install
	FUZZ_EXAMPLES=30 $(SANITIZE) address -q tests/engine tests/long/test_fuzz_handshake.py

test-long: test-address test-thread test-fuzz test-soak

test-address test-thread: test-%: install
	$(SANITIZE) $* -q $(STRESS)

# An input that fails is left in build/fuzz, and the fuzzer runs it again if given its path.
test-fuzz: install
	PATH=$(CURDIR)/$(BIN):$$PATH cmake -G Ninja -S tests/long -B build/fuzz -DCMAKE_CXX_COMPILER=$(CLANG)
	$(BIN)/cmake --build build/fuzz
	cd build/fuzz && mkdir -p corpus && \
	  ./fuzz_frames -max_total_time=$(FUZZ_SECONDS) \
	  -max_len=512 -len_control=0 -print_funcs=0 -timeout=60 corpus
	$(BIN)/pytest -q tests/long/test_fuzz_handshake.py

test-soak: install
	$(BIN)/pytest -q -s --timeout 0 tests/long/test_soak.py

test-release: install
	$(BIN)/pytest -q tests/release

test-training: .venv/examples
	$(BIN)/pytest tests/frameworks

# Needs etcd, and root for the network namespaces. The simulation runs beside the real processes.
test-elastic: .venv/examples
	$(BIN)/pytest -q $(SIMULATION) & \
	  $(BIN)/pytest -q tests/elastic --ignore $(SIMULATION); real=$$?; wait $$! && exit $$real

test-docs: .venv/examples
	$(BIN)/pytest -q tests/docs

test-replication: install
	$(BIN)/pytest -q tests/replication

# Lightning, transformers' Trainer and torchft, each through a death and a join.
test-integrations: .venv/examples build/frameworks/fetched build/torchft/fetched
	TORCHFT_USE_OTEL=false PYTHONPATH=$(CURDIR)/build/frameworks:$(CURDIR)/build/torchft \
	  $(BIN)/pytest -q tests/integrations

# Needs root, sshd and Slurm's daemons.
test-launch: .venv/examples build/mpi/openmpi/fetched
	$(BIN)/pytest -q tests/launch

# Needs root: Ray is only ever started in a network namespace that has nothing but loopback.
test-ray: install build/ray/fetched
	PYTHONPATH=$(CURDIR)/build/ray $(BIN)/pytest -q tests/on_ray

# Outside the environment, which the tests that run beside this are using.
build/ray/fetched: | .venv/created
	$(BIN)/pip install --quiet --target $(@D) ray==2.60.0
	touch $@

test-torch: install
	$(BIN)/python $(SUITE)/run.py $(SUITE)/3-ranks.txt cpu:3 nvidia:2,amd:1
	$(BIN)/python $(SUITE)/run.py $(SUITE)/8-ranks.txt cpu:8 nvidia:2,amd:3,ascend:2,cpu:1

# The backend under another torch, and a job that mixes the two. That torch takes about 6 GB.
test-other-torch: install
	$(PYTHON) -m venv $(OTHER)
	$(OTHER)/bin/pip install --quiet --config-settings build-dir=$(OTHER)/cmake \
	  torch==$(OTHER_TORCH) expecttest pytest pytest-timeout .
	$(OTHER)/bin/pytest tests/torch_backend
	$(BIN)/python $(SUITE)/two_versions.py $(OTHER)/bin/python
	$(OTHER)/bin/python $(SUITE)/run.py $(SUITE)/3-ranks.txt nvidia:2,amd:1 --ask

# The tests on CUDA tensors, with streams that run at once (0) and on 1 or 4 hardware queues.
test-cuda: test-cuda-queues-1 test-cuda-queues-0 test-cuda-suite test-cuda-queues-4

# Scripts that were written for NCCL, on CUDA tensors.
test-unedited: install-cuda build/frameworks/fetched
	tests/cuda/run pytest -q tests/unedited

# Outside the environment and without their dependencies, which would replace its torch.
build/frameworks/fetched: tests/unedited/frameworks.txt | .venv/created
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --target $(@D) -r $<
	touch $@

# `make test` runs these with no queues, and on the other torch.
test-cuda-queues-1: CUDA_TESTS += tests/torch_backend tests/device tests/core/test_send_recv.py

test-cuda-queues-%: install-cuda
	HETCCL_EMULATE_QUEUES=$* tests/cuda/run pytest -q -m 'gpu or not gpu' $(CUDA_TESTS)

test-cuda-suite: install-cuda
	tests/cuda/run python $(SUITE)/run.py $(SUITE)/cuda/2-ranks.txt cuda:2 cuda:1,rocm:1
	tests/cuda/run python $(SUITE)/run.py $(SUITE)/cuda/8-ranks.txt cuda:8 cuda:5,rocm:3

# The CUDA build of torch takes 5 GB. It stays outside the environment, and goes before it on the path.
install-cuda: build/cuda/gpu/built

build/cuda/gpu/built: .venv/examples build/cuda/site/fetched $(wildcard tests/cuda/gpu/*.*)
	$(BIN)/python tests/cuda/gpu/build.py build/cuda/site $(@D)
	touch $@

# The second wheel has headers that CUDA's own include.
build/cuda/site/fetched: | .venv/created
	rm -rf $(@D)
	$(BIN)/pip install --quiet --target $(@D) torch==2.14.1 nvidia-cuda-crt==13.0.88
	touch $@

test-abi: install build/witnesses/headers/fetched build/witnesses/bindings/fetched
	$(BIN)/pytest -m abi tests/abi

# The machine cannot write bytecode, and compiles very slowly. Debian's pyverbs is the witness.
test-rdma: install
	$(BIN)/python -m compileall -q hetccl $(PACKAGES)
	mkdir -p build/pyverbs && ln -sfn /usr/lib/python3/dist-packages/pyverbs build/pyverbs/
	$(RDMA_TESTS) --collect-only >/dev/null
	PYTHONPATH=$(CURDIR)/build/pyverbs $(BIN)/python tests/rdma/machine.py env TEST_START_METHOD=fork $(RDMA_TESTS)

# Outside the environment and without their dependencies, which would replace its torch.
build/witnesses/%/fetched: tests/abi/%.txt | .venv/created
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-deps --no-compile --only-binary :all: --target $(@D) -r $<
	touch $@

# Needs root, for the network namespaces.
benchmarks: .venv/examples .venv/plots
	$(BIN)/python benchmarks/run.py
	$(BIN)/python benchmarks/rails.py
	$(BIN)/python benchmarks/planning.py
	$(BIN)/python benchmarks/line_rate.py
	$(BIN)/python benchmarks/wan.py
	$(BIN)/python benchmarks/checksums.py
	$(BIN)/python benchmarks/flags.py
	$(BIN)/python benchmarks/host_time.py experts
	$(BIN)/python benchmarks/records.py
	$(BIN)/python benchmarks/training_steps.py

# Needs root too. For a part of it: make compare COMPARE='--parts host --peers Gloo --sizes 8 1M'
COMPARE ?= --into docs/compare
compare: install .venv/plots build/mpi/openmpi/fetched build/mpi/mpich/fetched
	PYTHONPATH=$(CURDIR)/benchmarks $(BIN)/python -m compare $(COMPARE)

# Outside the environment and apart, since both have an mpiexec and a libmpi.
MPI_VERSION_openmpi := 5.0.11
MPI_VERSION_mpich := 5.0.2
build/mpi/%/fetched: | .venv/created
	$(BIN)/pip install --quiet --ignore-installed --no-warn-script-location --only-binary :all: \
	  --prefix $(@D) $*==$(MPI_VERSION_$*) mpi4py==4.1.2
	touch $@

.venv/plots: .venv/created
	$(BIN)/pip install --quiet matplotlib
	touch $@

benchmarks-elastic: .venv/examples build/torchft/fetched
	$(BIN)/python benchmarks/replicas.py
	$(BIN)/python benchmarks/many_members.py
	$(BIN)/python benchmarks/recovery.py
	$(BIN)/python benchmarks/chaos.py sums 100
	$(BIN)/python benchmarks/chaos.py training
	TORCHFT_USE_OTEL=false PYTHONPATH=build/torchft $(BIN)/python benchmarks/goodput.py

benchmarks-slow-links: .venv/examples .venv/plots build/torchft/fetched
	$(BIN)/python benchmarks/slow_links.py
	TORCHFT_USE_OTEL=false PYTHONPATH=build/torchft $(BIN)/python benchmarks/time_to_loss.py loss noise race

# Outside the environment, and without its dependency on torch.
build/torchft/fetched: | .venv/created
	$(BIN)/pip install --quiet --target $(@D) opentelemetry-exporter-otlp-proto-http==1.39.0
	$(BIN)/pip install --quiet --target $(@D) --no-deps torchft==0.2.0
	touch $@

# Offline: these build against the packages that $(PYTHON) already has, and install nothing into it.
ON_GPU := PYTHONPATH=$(CURDIR)/build/gpu/site:$(CURDIR)/benchmarks$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -P

test-gpu: gpu-build
	$(ON_GPU) -m pytest -m gpu --timeout 200 --session-timeout 450 tests/gpu

benchmarks-gpu: gpu-build
	$(ON_GPU) benchmarks/gpu.py

# For a GPU host that is offline: run this on any other, and take build/wheels along.
GPU_PYTHON_VERSION ?= 3.12
gpu-wheels:
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --dest build/wheels \
	  --python-version $(GPU_PYTHON_VERSION) msgspec bracex

gpu-build:
	rm -rf build/gpu/site
	$(PYTHON) -c 'import bracex, msgspec' 2>/dev/null || \
	  $(PYTHON) -m pip install --quiet --no-index --no-deps --find-links build/wheels \
	  --target build/gpu/site msgspec bracex || \
	  { echo 'install msgspec and bracex, or bring build/wheels from `make gpu-wheels`' >&2; exit 1; }
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-build-isolation \
	  --config-settings build-dir=build/gpu/cmake --target build/gpu/site .

# mypy and import-linter cannot follow the folders into the package, so they get a tree of links.
# -S keeps the editable install from hiding that tree.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE) $(shell find tests -name '*.?pp')
	rm -rf build/lint && mkdir -p build/lint
	cp -rs $(CURDIR)/hetccl build/lint/
	cp -rs $(addprefix $(CURDIR)/,$(PACKAGES)) build/lint/hetccl/
	cp -rs $(CURDIR)/benchmarks $(CURDIR)/examples build/lint/
	cd build/lint && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../mypy hetccl benchmarks examples
	cd build/lint && PYTHONPATH=.:$$(echo ../../.venv/lib/*/site-packages) \
	  ../../$(BIN)/python -S ../../$(BIN)/lint-imports --no-cache ../../pyproject.toml

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	@$(BIN)/clang-format -i $(NATIVE) $(shell find tests -name '*.?pp')

install: .venv/installed

.venv/installed: .venv/created $(BUILD_FILES) $(NATIVE)
	$(BIN)/pip install --quiet --no-build-isolation --editable '.[dev]'
	touch $@

# Naming torch keeps pip from replacing it. hetccl itself is not built again.
.venv/examples: .venv/installed
	$(BIN)/pip install --quiet torch==2.13.0 'hetccl[examples]'
	touch $@

.venv/created:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0 nanobind scikit-build-core cmake ninja
	touch $@

clean:
	rm -rf .venv build
