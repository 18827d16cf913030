"""Checks the kernels' machine code for one AMD GPU: amd_code_test.py CLANG TARGET.hsaco"""

import re
import subprocess
import sys
import unittest
from pathlib import Path

CLANG, OBJECT = sys.argv.pop(1), Path(sys.argv.pop(1))


def llvm(tool, *options):
    path = subprocess.check_output([CLANG, f"-print-prog-name=llvm-{tool}"], text=True).strip()
    return subprocess.check_output([path, *options, OBJECT], text=True)


TARGET = OBJECT.stem
NOTES = llvm("readelf", "--notes")
CODE = re.findall(r"^\t([a-z]\w+[^/\n]*)", llvm("objdump", "--disassemble"), re.MULTILINE)

# By family: how a load and a store go past the caches, how an acquire empties them, how a release writes
# them back, and how a wavefront waits for its stores.
FAMILIES = {
    "gfx94|gfx95": ("sc0 sc1", "sc0 sc1", "buffer_inv sc0 sc1", "buffer_wbl2", r"s_waitcnt vmcnt\(0\)"),
    "gfx90a": ("glc", "", "buffer_invl2", "buffer_wbl2", r"s_waitcnt vmcnt\(0\)"),
    "gfx90": ("glc", "", "buffer_wbinvl1", None, r"s_waitcnt vmcnt\(0\)"),
    "gfx10": ("glc dlc", "", "buffer_gl1_inv", None, "s_waitcnt_vscnt null, 0"),
    "gfx11": ("glc", "", "buffer_gl1_inv", None, "s_waitcnt_vscnt null, 0"),
    "gfx12": ("SCOPE_SYS", "SCOPE_SYS", "global_inv scope:SCOPE_SYS", "global_wb", "s_wait_storecnt 0"),
}
LOAD, STORE, INVALIDATE, WRITE_BACK, DRAIN = next(v for k, v in FAMILIES.items() if re.match(k, TARGET))
ANY_STORE = r"(flat|global)_store"
WORD = r"(dwordx2|b64)"


def places(pattern):
    return [at for at, line in enumerate(CODE) if re.match(pattern, line)]


def nearest(pattern, at, step):
    while 0 <= (at := at + step) < len(CODE):
        if re.match(pattern, CODE[at]):
            return CODE[at]
    return ""


def figures(name):
    """A value for each kernel."""
    return [int(value) for value in re.findall(rf"\.{name}: +(\d+)", NOTES)]


KERNELS = 3


class Kernel(unittest.TestCase):
    def test_spills_no_vector_register_and_needs_no_scratch_memory(self):
        self.assertEqual(figures("vgpr_spill_count"), [0] * KERNELS)
        self.assertEqual(figures("private_segment_fixed_size"), [0] * KERNELS)

    def test_has_the_wavefront_of_its_family(self):
        self.assertEqual(figures("wavefront_size"), [64 if TARGET.startswith("gfx9") else 32] * KERNELS)

    def test_moves_flags_as_whole_words_past_the_caches(self):
        self.assertGreater(len(places(rf"(flat|global)_load_{WORD} .*{LOAD}")), 100)
        self.assertGreater(len(places(rf"{ANY_STORE}_{WORD} .*{STORE}")), 100)

    def test_an_acquire_empties_the_caches_after_its_load(self):
        loads = [nearest(r"(flat|global)_load", at, -1) for at in places(INVALIDATE)]
        self.assertGreater(sum(LOAD in load for load in loads), 4)

    @unittest.skipUnless(WRITE_BACK, "this family's caches write through")
    def test_a_release_waits_for_its_write_back_before_any_store(self):
        self.assertTrue(places(WRITE_BACK))
        for at in places(WRITE_BACK):
            self.assertRegex(nearest(f"{DRAIN}|{ANY_STORE}", at, 1), DRAIN)

    def test_a_barrier_waits_for_the_stores_before_it(self):
        self.assertTrue(places("s_barrier"))
        for at in places("s_barrier"):
            self.assertRegex(nearest(f"{DRAIN}|{ANY_STORE}", at, -1), DRAIN)

    def test_a_wavefront_reports_a_task_only_after_its_stores(self):
        self.assertTrue(places("ds_add_u32"))
        for at in places("ds_add_u32"):
            self.assertRegex(nearest(f"{DRAIN}|{ANY_STORE}", at, -1), DRAIN)


unittest.main()
