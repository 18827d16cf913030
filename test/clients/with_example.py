"""The training example's losses with two ranks match those of one process."""

import sys
import tempfile
from pathlib import Path

import harness

options = harness.parse_options(__doc__)
harness.require("torch", options)
example = Path(__file__).resolve().parents[2] / "examples/train_ddp.py"
with tempfile.TemporaryDirectory() as name:
    status = harness.start_ranks(options, Path(name), [example, "--check"])
    if status != 0:
        harness.show_logs(Path(name))
    passed = harness.tutti_served(options, Path(name)) and status == 0
print(f"{example.name}: {'passed' if passed else 'FAILED'}")
sys.exit(0 if passed else 1)
