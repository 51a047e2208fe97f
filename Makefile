# Each target makes the virtual environment that it needs. Only Rust and Python 3.11 or later must be installed.
PYTHON ?= python3

.PHONY: demo test test-interop bench lint format wheel
.PRECIOUS: .venv-%/ready

demo: build-demo
	.venv-demo/bin/pelton demo $(TEXT)

# The kernels differ for each instruction set, so the tests run on every one that this processor has.
test: lint
	for isa in $$(.venv-test/bin/python -c "from pelton import _core; print(*_core.instruction_sets())"); do \
		echo "== $$isa" && export PELTON_ISA=$$isa && \
		cargo test --workspace --exclude pelton-python --quiet && \
		.venv-test/bin/pytest -q -n 2 --ignore tests/interop || exit 1; \
	done

test-interop: build-interop
	HF_HUB_DISABLE_TELEMETRY=1 ORT_DISABLE_TELEMETRY=1 .venv-interop/bin/pytest -q tests/interop

bench: build-bench
	.venv-bench/bin/python benchmarks/compare.py $(SUITES)
	.venv-bench/bin/python benchmarks/compiling.py

lint: build-test
	cargo fmt --all --check
	PYO3_PYTHON=$(CURDIR)/.venv-test/bin/python cargo clippy --workspace --all-targets -- -D warnings
	.venv-test/bin/ruff check
	.venv-test/bin/ruff format --check
	.venv-test/bin/mypy
	.venv-test/bin/python -m mypy.stubtest pelton._core

format: .venv-test/ready
	cargo fmt --all
	.venv-test/bin/ruff format

# One wheel serves every environment. Building in each would compile the extension again for each interpreter.
wheel: .venv-demo/ready
	rm -rf target/wheels
	.venv-demo/bin/maturin build --release --quiet --interpreter .venv-demo/bin/python

build-%: .venv-%/ready wheel
	.venv-$*/bin/python -m pip install --quiet --force-reinstall --no-deps target/wheels/*.whl

.venv-%/ready: pyproject.toml
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet "pip>=25.1"
	.venv-$*/bin/python -m pip install --quiet --no-compile --group $*
	touch $@
