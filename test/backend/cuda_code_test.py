"""The instructions with which the kernel uses an NVSwitch, which no simulation runs.

Usage: cuda_code_test.py FOLDER_WITH_PTX
"""

import re
import sys
import unittest
from pathlib import Path

FOLDER = Path(sys.argv[1])
PTX_WITH_MULTIMEM = (8, 1)
SKIPPED = 77


def has_multimem(ptx):
    version = tuple(map(int, re.search(r"^\.version (\d+)\.(\d+)", ptx, re.M).groups()))
    return version >= PTX_WITH_MULTIMEM and int(re.search(r"^\.target sm_(\d+)", ptx, re.M)[1]) >= 90


def kernel_of(ptx, name):
    (body,) = (entry for entry in ptx.split(".entry ") if entry.startswith(f"tutti_{name}_kernel"))
    return body


KERNELS = [
    kernel_of(ptx, name)
    for ptx in map(Path.read_text, FOLDER.glob("*.ptx"))
    if has_multimem(ptx)
    for name in ("direct", "general")
]


class Multicast(unittest.TestCase):
    def test_stores_are_whole_and_narrow_sums_accumulate_in_float32(self):
        for kernel in KERNELS:
            self.assertEqual(
                set(re.findall(r"multimem\.\S+", kernel)),
                {
                    "multimem.st.weak.global.v4.f32",
                    "multimem.st.weak.global.b64",
                    "multimem.ld_reduce.relaxed.sys.global.add.v4.f32",
                    "multimem.ld_reduce.relaxed.sys.global.add.acc::f32.v4.bf16x2",
                    "multimem.ld_reduce.relaxed.sys.global.add.acc::f32.v4.f16x2",
                },
            )

    def test_the_alias_fence_comes_before_the_release_and_its_signals(self):
        for kernel in KERNELS:
            order = re.findall(r"fence\.\S+;|st\.relaxed\.sys", kernel)
            after = [order[i + 1] for i, word in enumerate(order) if word == "fence.proxy.alias;"]
            self.assertEqual(set(after), {"fence.acq_rel.sys;"})


if __name__ == "__main__":
    if not KERNELS:
        print("the kernel was built for no GPU that can multicast")
        sys.exit(SKIPPED)
    unittest.main(argv=sys.argv[:1])
