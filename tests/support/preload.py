"""Imported once by the process that test ranks are forked from, which spares each rank ten seconds of imports."""

import importlib
import os

os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_HUB_VERBOSITY="error", TORCH_CPP_LOG_LEVEL="FATAL")

for command in ("main", "run", "plan", "batch", "verify"):
    importlib.import_module(f"tpinfer.cli.{command}")
for name in ("pytest", "tests.support.oracle", "transformers.models.qwen3_vl_moe.modeling_qwen3_vl_moe"):
    importlib.import_module(name)
