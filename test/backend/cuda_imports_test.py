"""The CUDA module needs the driver alone, and only what a driver for CUDA 12.0 has.

Usage: cuda_imports_test.py MODULE TOOLKIT_INCLUDE_FOLDER
"""

import re
import subprocess
import sys
import unittest
from pathlib import Path

MODULE, INCLUDE = sys.argv[1:3]
OLDEST_DRIVER = 12000


def symbols(*options):
    listing = subprocess.run(["nm", *options, MODULE], check=True, capture_output=True, text=True).stdout
    # The module loads without those that are weak.
    return [line.split()[-1] for line in listing.splitlines() if line.split()[-2] != "w"]


def first_version(symbol):
    """The toolkit declares a type for each revision of a function, named after the release that added it."""
    name, _, revision = symbol.partition("_v")
    types = Path(INCLUDE, "cudaTypedefs.h").read_text(encoding="utf-8")
    versions = sorted({int(version) for version in re.findall(rf"\*PFN_{name}_v(\d+)", types)})
    return versions[min(int(revision or 1), len(versions)) - 1]


class Imports(unittest.TestCase):
    def test_no_import_is_newer_than_the_oldest_driver(self):
        imports = [name for name in symbols("-Du") if re.match(r"cu[A-Z]", name)]
        self.assertIn("cuLaunchKernelEx", imports)
        self.assertEqual([name for name in imports if first_version(name) > OLDEST_DRIVER], [])

    def test_the_runtime_is_neither_imported_nor_linked_in(self):
        self.assertEqual([name for name in symbols("-Du") if re.match(r"_*cuda[A-Z]", name)], [])
        self.assertNotIn(b"cudaErrorInsufficientDriver", Path(MODULE).read_bytes())


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
