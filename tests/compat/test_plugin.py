"""A plugin that was written against a release still works."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
# No hook depends on DeepSpeed, which takes seconds to import. Without it, trials use the plain engine.
PYTEST = "import gc, sys, pytest; gc.disable(); sys.modules['deepspeed'] = None; sys.exit(pytest.main())"


@pytest.mark.slow
def test_every_hook_of_the_released_plugin_takes_effect(tmp_path):
    # Importing a plugin registers its classes for good, and other tests go through all that is registered.
    checks = subprocess.run(
        [sys.executable, "-c", PYTEST, HERE / "plugin_checks.py", f"--basetemp={tmp_path}", "-q"],
        cwd=HERE.parents[1],
        env=os.environ | {"PYTHONPATH": str(HERE / "promised")},
        capture_output=True,
        text=True,
    )
    assert checks.returncode == 0, checks.stdout + checks.stderr
