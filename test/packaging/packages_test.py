"""The packages that scripts/package has left in $BUILD/packages. It needs the groups pack and audit."""

import re
import tarfile
import unittest

from harness import BENCH, BUILD, ROOT, Case, attempt, output

PACKAGES = BUILD / "packages"
DEBS = {deb.name.split("_")[0]: deb for deb in PACKAGES.glob("*.deb")}
RPMS = {rpm.name.rsplit("-", 2)[0]: rpm for rpm in PACKAGES.glob("*.rpm")}
MODULES = {"tutti-" + re.search(r"_(\w+)", path.name)[1] for path in BUILD.glob("lib/tutti/libtutti_*.so")}
VENDOR = re.compile("cuda|nvidia|hip|rocm|hsa|verbs")


class Debs(Case):
    def test_there_is_one_for_each_part(self):
        self.assertEqual(DEBS.keys(), {"libtutti0", "libtutti-dev", "tutti", "tutti-compat", *MODULES})

    def test_only_a_module_needs_its_vendor(self):
        for name, deb in DEBS.items():
            needs = output("dpkg-deb", "--field", deb, "Depends")
            self.assertRegex(needs, r"libsodium.*libstdc" if name == "libtutti0" else r"libtutti0 \(= ")
            self.assertEqual(bool(VENDOR.search(needs)), name.startswith("tutti-hip"), needs)

    def test_lintian_finds_no_error_and_nothing_unhardened(self):
        report = output("lintian", "--allow-root", "--fail-on", "error", "--display-info", *DEBS.values())
        self.assertNotRegex(report, "hardening-no-(pie|relro|bindnow)")


class Rpms(Case):
    def test_there_is_one_for_each_part(self):
        self.assertEqual(RPMS.keys(), {"tutti-libs", "tutti-devel", "tutti", "tutti-compat", *MODULES})

    def test_none_passes_for_nccl_and_the_library_needs_no_vendor(self):
        self.assertNotRegex(output("rpm", "-qp", "--provides", *RPMS.values()), "[nr]ccl")
        needs = output("rpm", "-qp", "--requires", RPMS["tutti-libs"])
        self.assertIn("libsodium", needs)
        self.assertNotRegex(needs, VENDOR)

    def test_rpmlint_finds_no_error(self):
        report = output("rpmlint", "--config", ROOT / "packaging/rpmlint.toml", *RPMS.values())
        self.assertIn(f"{len(RPMS)} packages and 0 specfiles checked; 0 errors", report)

    def test_they_install_into_an_empty_root_run_and_leave(self):
        root = self.new_folder()
        rpm = ("rpm", "--root", root, "--dbpath", "/database")
        # The root has no system, so the system's libraries are missing. Nothing else may be.
        missing = re.findall(
            r"^\s+(\S+).* is needed by", attempt(*rpm, "-i", "--test", *RPMS.values()).stderr, re.M
        )
        self.assertIn("libc.so.6()(64bit)", missing)
        self.assertEqual([name for name in missing if re.search("tutti|ccl|cuda", name)], [])

        output(*rpm, "--install", "--nodeps", "--noscripts", *RPMS.values())
        output(root / "usr/bin/tutti", *BENCH)
        self.check_consumer("find_package", f"-DCMAKE_PREFIX_PATH={root}/usr")
        output(*rpm, "--erase", "--noscripts", *RPMS)
        left = [
            path for path in (root / "usr").rglob("*") if "tutti" in path.name.lower() or not path.is_dir()
        ]
        self.assertEqual(left, [])


class Source(Case):
    def test_it_holds_the_tree_and_nothing_that_was_built(self):
        with tarfile.open(*PACKAGES.glob("tutti-*.tar.xz")) as archive:
            files = {member.name.split("/", 1)[1] for member in archive if not member.isdir()}
        tree = output("git", "-C", ROOT, "ls-files", "--cached", "--others", "--exclude-standard")
        self.assertEqual(files, set(tree.splitlines()))


if __name__ == "__main__":
    unittest.main()
