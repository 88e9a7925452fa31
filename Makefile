# The front door. Each target sets up what it needs; docs/building.md describes them and these variables.
PYTHON ?= python3
PREFIX ?= /usr/local
BUILD ?= build
VENV ?= .venv
JOBS ?= $(shell nproc)
OFFLINE ?=
CMAKE_FLAGS ?=
CTEST_FLAGS ?=
PYTEST_FLAGS ?=
BENCH_FLAGS ?=
RUST_PROGRAMS ?=
UV ?=
# PyTorch takes gigabytes, so only the targets that test with it bring it.
FRAMEWORKS ?= $(if $(filter test test-cluster test-gpu,$(MAKECMDGOALS)),1)

# NVIDIA's compiler wheels follow the driver. The tests compile kernels without a GPU too, so they always take one.
driver_major := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: *\([0-9]*\).*/\1/p')
CUDA ?= $(if $(filter 12,$(driver_major)),cuda12,$(if $(driver_major)$(filter test test-rust,$(MAKECMDGOALS)),cuda13))

comma := ,
space := $() $()
frameworks := $(if $(filter 1,$(FRAMEWORKS)),test-frameworks)
extras := $(strip test $(CUDA) $(frameworks))
venv_package := $(VENV)/package-$(subst $(space),-,$(extras)).stamp
jax_for_gpu := $(if $(and $(frameworks),$(driver_major),$(CUDA)),"jax[$(CUDA)]; python_version >= '3.11'")
core := $(BUILD)/core
package_sources := pyproject.toml CMakeLists.txt \
	$(shell find cmake libcore kernels bindings/ir bindings/nccl bindings/python bench -name __pycache__ -prune -o -type f -print)
pip_install = $(python) -m pip install --disable-pip-version-check
build_package = $(pip_install) --config-settings=build-dir='$(abspath $(BUILD))/wheel/{wheel_tag}'

ifeq ($(OFFLINE),1)
site := $(abspath $(BUILD))/site
python := $(PYTHON)
package := $(BUILD)/site.stamp
export PATH := $(site)/bin:$(PATH)
export PYTHONPATH := $(site)$(if $(PYTHONPATH),:$(PYTHONPATH))
else
python := $(abspath $(VENV))/bin/python
package := $(venv_package)
linters := $(VENV)/linters.stamp
cmake_wheel := $(if $(shell command -v cmake),,$(VENV)/bin/cmake)
export PATH := $(abspath $(VENV))/bin:$(PATH)
endif

cmake := $(or $(cmake_wheel),cmake)
export SIMULATOR_DIR := $(abspath $(core))/simulator
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
export CARGO_BUILD_JOBS := $(JOBS)
export CARGO_TARGET_DIR := $(abspath $(BUILD))/cargo
export RUST_PROGRAMS
ifneq ($(shell command -v ninja),)
export CMAKE_GENERATOR ?= Ninja
endif

# The C tests take NVRTC and nvJitLink from the wheels too, if those are installed.
wheel_libraries = $(shell $(python) -c 'import glob, site; \
	print(*(found for folder in site.getsitepackages() for found in glob.glob(folder + "/nvidia/*/lib")), sep=":")')
ctest = COVEY_CUDA_LIBRARY_PATH="$${COVEY_CUDA_LIBRARY_PATH:-$(wheel_libraries)}" \
	ctest --test-dir $(core) --output-on-failure --no-tests=error $(CTEST_FLAGS)

.NOTPARALLEL:
.PHONY: library install package demo bench test test-rust test-cluster test-gpu test-programs rust-gpu-programs
.PHONY: has-gpu has-cargo configure simulator linters lint abi-update clean

library: configure
	$(cmake) --build $(core) --target covey covey_static covey_nccl

install: library
	DESTDIR="$(DESTDIR)" $(cmake) --install $(core) --prefix "$(PREFIX)"

package: $(package)

demo: $(package)
	$(python) examples/python/demo.py

bench: $(package)
	$(python) -m covey.bench.compare --json $(BUILD)/bench.json --markdown $(BUILD)/bench.md $(BENCH_FLAGS)

test: $(package) test-programs
	$(ctest)
	$(python) -m pytest tests -m 'not slow' $(PYTEST_FLAGS)

test-rust: has-cargo $(package) test-programs
	$(python) -m pytest tests/rust -m 'not slow' $(PYTEST_FLAGS)

test-cluster: $(package) test-programs
	$(python) -m pytest tests -m slow $(PYTEST_FLAGS)

# pytest exits with 5 if PYTEST_FLAGS selects none of the tests that run alone.
test-gpu: has-gpu $(package) test-programs
	$(ctest)
	$(python) -m pytest tests -m 'gpu and not alone' $(PYTEST_FLAGS)
	$(python) -m pytest tests -m 'gpu and alone' $(PYTEST_FLAGS) -n 0 || test $$? = 5

has-gpu:
	@nvidia-smi -L || { echo 'make test-gpu needs an NVIDIA GPU and its driver. Without one, run make test.'; exit 1; }

has-cargo:
	@cargo --version || { echo 'This needs cargo, with clippy and rustfmt: install Rust from https://rustup.rs'; exit 1; }

rust-gpu-programs: has-cargo
	$(PYTHON) tests/rust/gpu_programs.py '$(or $(RUST_PROGRAMS),$(BUILD)/rust-gpu-programs)'

test-programs: configure
	$(cmake) --build $(core)

simulator: configure
	$(cmake) --build $(core) --target simulator

linters: $(package) $(linters) library

lint: linters
	.ci/lint $(core)

abi-update: $(package) library
	$(python) .ci/check_abi.py --update $(core)/libcovey.so

clean:
	rm -rf $(core) $(BUILD)/wheel $(BUILD)/site $(BUILD)/site.stamp $(BUILD)/ci $(BUILD)/cargo $(BUILD)/rust-gpu-programs

configure: $(cmake_wheel)
	$(cmake) -S . -B $(core) $(CMAKE_FLAGS)

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/bin/cmake: | $(VENV)/bin/pip
	$(pip_install) cmake

$(venv_package): $(package_sources) | $(VENV)/bin/pip
ifeq ($(UV),1)
	$(pip_install) uv
	$(python) -m uv pip install --quiet -r pyproject.toml $(addprefix --extra=,$(extras)) $(jax_for_gpu)
	$(build_package) --no-deps .
else
	$(build_package) '.[$(subst $(space),$(comma),$(extras))]' $(jax_for_gpu)
endif
	touch $@

$(VENV)/linters.stamp: .ci/linters.txt | $(VENV)/bin/pip
	$(pip_install) -r $<
	touch $@

$(BUILD)/site.stamp: $(package_sources)
	$(build_package) --no-index --no-build-isolation --no-deps --upgrade --target $(site) .
	touch $@
