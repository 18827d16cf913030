"""The flags of AMD's kernel must stop Clang from deleting a bounds check: kept_guards_test.py FLAGS..."""

import ctypes
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

KERNEL_FLAGS = sys.argv[1:]
CLANG = "clang++-22"
LAUNCHER = Path(__file__).resolve().parents[2] / "scripts/compile-as-for-gpus"
SOURCE = """
static unsigned least(unsigned a, unsigned b) { return b < a ? b : a; }
static unsigned share(unsigned bytes, unsigned begin, unsigned most) {
  return begin < bytes ? least(bytes - begin, most) : 0;
}
extern "C" int has_share(unsigned bytes, unsigned begin, unsigned most) {
  return share(bytes, begin, most) > 0;
}
"""


def shares_inside_and_beyond(flags):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "share.cpp").write_text(SOURCE)
        arguments = ["-O3", *flags, "-Qunused-arguments", "-c", "share.cpp", "-o", "share.o"]
        subprocess.run([LAUNCHER, CLANG, "c++", *arguments], cwd=folder, check=True)
        subprocess.run([CLANG, "-shared", "share.o", "-o", "share.so"], cwd=folder, check=True)
        has_share = ctypes.CDLL(f"{folder}/share.so").has_share
        return has_share(100, 64, 64), has_share(100, 128, 64)


class KeptGuards(unittest.TestCase):
    def test_the_kernels_flags_keep_the_check(self):
        self.assertEqual(shares_inside_and_beyond(KERNEL_FLAGS), (1, 0))

    # If a later Clang keeps it, neither the test above nor TUTTI_GPU_PASSES shows what the flags do.
    def test_without_them_this_clang_deletes_it(self):
        self.assertEqual(shares_inside_and_beyond([]), (1, 1))


if shutil.which(CLANG) is None:
    print(f"Skipped: there is no {CLANG}")
    sys.exit(77)
unittest.main(argv=sys.argv[:1])
