BIN := .venv/bin
# uv finds or downloads the interpreter that .python-version names. If it is not on PATH, it is installed in .uv.
UV ?= $(or $(shell command -v uv),.uv/bin/uv)
# Installs uv and does nothing else, so any version will do.
PYTHON ?= python3
INSTALL = $(UV) pip install --python $(@D)/bin/python
# Fails a test that calls a function whose tensors do not match its annotations.
STRICT := -W error::tests.helpers.type_checking.AnnotationWarning
# The trained run that `make bench` times. It is trained first if it is not there.
RUN ?= outputs/bench_run

.PHONY: demo pretrained train test test-all lint bench gpu-check

train: .venv/base
	$(BIN)/core train --plugin evidence_residual $(ARGS)

demo: .venv/base outputs/demo_input/transforms.json
	$(BIN)/core reconstruct outputs/demo_input/images --out outputs/demo --refine-steps 600 --flythrough-seconds 4

outputs/demo_input/transforms.json: | .venv/base
	$(BIN)/core data generate $(@D) --frames 24 --size 192 256

# Trains the built-in weights: a single-scale network, and then the cascade that starts from it.
pretrained: .venv/base
	$(BIN)/core train --plugin evidence_fine --out outputs/pretrained_base --set losses.residual_penalty=false \
		--set options.start_from_evidence=false --set options.cross_check=false --set options.max_confident_move=null
	$(BIN)/core train --plugin evidence_fine --preset pretrained --start-from outputs/pretrained_base --out outputs/pretrained

test: .venv/dev
	$(BIN)/pytest $(STRICT) -m "not slow" $(ARGS)

test-all: .venv/all .venv-cuda/cuda
	$(BIN)/pytest $(STRICT) $(ARGS)
	.venv-cuda/bin/pytest tests/core/kernels -k cuda

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/all $(RUN)/model.safetensors
	$(BIN)/python -m benchmarks $(RUN) $(ARGS)

gpu-check: .venv-cuda/cuda
	.venv-cuda/bin/python -m benchmarks.gpu_check $(ARGS)

$(RUN)/model.safetensors: | .venv/base
	$(BIN)/core train --plugin evidence_residual --out $(RUN)

# It runs outside the checkout, where .python-version cannot send a pyenv shim to a version that pyenv lacks.
.uv/bin/uv:
	cd / && $(PYTHON) -m venv "$(CURDIR)/.uv"
	.uv/bin/pip install --quiet uv

# An existing environment is kept unless it has another Python version.
.venv/python .venv-cuda/python: .python-version | $(filter .uv/bin/uv,$(UV))
	grep -Eqs "^version(_info)? = $$(cat $<)" $(@D)/pyvenv.cfg || $(UV) venv --quiet --clear --seed $(@D)
	touch $@

.venv/base: .venv/python pyproject.toml
	$(INSTALL) --editable .
	touch $@

.venv/dev: .venv/base
	$(INSTALL) --quiet --editable ".[dev,video]"
	touch $@

.venv/all: .venv/dev
	$(INSTALL) --quiet --editable ".[view,peers,wandb]" huggingface-hub
# The tests use only the weights of the first and three modules of the second, whose dependencies may not match torch.
	$(INSTALL) --quiet --no-deps lpips==0.1.4 diffsynth==2.1.12
	touch $@

# The cuda extra needs an older NumPy, so it has an environment of its own.
.venv-cuda/cuda: .venv-cuda/python pyproject.toml
	$(INSTALL) --quiet --editable ".[cuda,dev,video]"
	touch $@
