"""Other projects can use an installed tree that has been moved, or the sources."""

import os
import re
import shlex
import unittest

from harness import BENCH, BUILD, EXAMPLE, ROOT, SUMMED, Case, attempt, output

CC = os.environ.get("CC", "cc")


class Installed(Case):
    @classmethod
    def setUpClass(cls):
        folder = cls.new_folder()
        for component in ("runtime", "compat", "development", "tools"):
            output("cmake", "--install", BUILD, "--prefix", folder / "first", "--component", component)
        cls.prefix = (folder / "first").rename(folder / "moved")
        cls.tutti = cls.prefix / "bin/tutti"
        cls.lib = next(cls.prefix.rglob("pkgconfig")).parent
        cls.commands = re.findall(r"^  ([a-z-]+) ", output(cls.tutti, "--help").split("ubcommands")[-1], re.M)

    def pkg_config(self, *options):
        return shlex.split(output("pkg-config", *options, "tutti", PKG_CONFIG_PATH=f"{self.lib}/pkgconfig"))

    def compile(self, source, *flags, name="a.out", folder=None):
        folder = folder or self.new_folder()
        if isinstance(source, str):
            (folder / "source.c").write_text(source)
            source = folder / "source.c"
        output(CC, source, "-o", folder / name, *flags)
        return folder / name

    def options_of(self, command):
        return set(re.findall(r"^  (?:-\w,)? *(--[a-z-]+)", output(self.tutti, command, "--help"), re.M))

    def test_no_file_remembers_where_it_was_built_or_installed(self):
        for path in self.prefix.rglob("*"):
            self.assertTrue(path.resolve(strict=True).is_relative_to(self.prefix), path)
            if path.suffix in (".cmake", ".pc"):
                self.assertNotRegex(path.read_text(), rf'(["=;\s]|-[IL]){re.escape(str(ROOT))}\b|/first')
            elif path.is_file() and path.read_bytes().startswith(b"\x7fELF"):
                self.assertNotRegex(output("readelf", "--dynamic", path), r"PATH.*[\[:]/")

    def test_nothing_stands_where_nccl_or_rccl_would(self):
        for folder in (self.lib, self.lib / "pkgconfig", self.lib / "cmake", self.prefix / "include"):
            self.assertEqual(
                [path for path in folder.iterdir() if "tutti" not in path.name.lower()],
                [path for path in folder.iterdir() if path.name in ("cmake", "pkgconfig")],
            )

    def test_the_command_finds_the_library(self):
        output(self.tutti, *BENCH)
        preloaded = output(self.tutti, "run", "--drop-in", "nccl", "--", "printenv", "LD_PRELOAD")
        self.assertEqual(preloaded, f"{self.lib}/tutti/libnccl.so.2\n")

    def test_find_package(self):
        self.check_consumer("find_package", f"-DCMAKE_PREFIX_PATH={self.prefix}")

    def test_pkg_config(self):
        program = self.compile(EXAMPLE, "-std=c99", *self.pkg_config("--cflags", "--libs"))
        self.assertEqual(output(program, LD_LIBRARY_PATH=self.lib), SUMMED)
        self.assertIn("ncclAllReduce@TUTTI_0", output("nm", "-D", program))

    def test_a_program_built_for_nccl_root_is_one_that_nccl_could_run(self):
        program = self.check_consumer(
            "find_library", f"-DNCCL_ROOT={self.pkg_config('--variable=nccl_root')[0]}"
        )
        self.assertRegex(output("nm", "-D", program), r"U ncclAllReduce\n")
        self.assertEqual(
            re.findall(r"NEEDED.*\[(lib(?:nccl|tutti).*)]", output("readelf", "-d", program)),
            ["libnccl.so.2"],
        )

    def test_references_without_a_version_bind_to_the_library(self):
        names = set(re.findall(r"\b(nccl[A-Z]\w+)\(", EXAMPLE.read_text()))
        stub = "".join(f"int {name}(void) {{ return 1; }}" for name in names)
        other = self.compile(stub, "-shared", name="libother.so")
        program = self.compile(EXAMPLE, other, *self.pkg_config("--cflags"))
        self.assertEqual(output(program, LD_PRELOAD=self.lib / "libtutti.so"), SUMMED)

    def test_the_hip_module_is_that_of_the_programs_rocm_or_else_the_newest_that_loads(self):
        modules = self.lib / "tutti"
        runtimes = self.new_folder()
        for major in (5, 6, 7, 8):
            name = f"libamdhip64.so.{major}"
            runtime = self.compile("int hip;", "-shared", f"-Wl,-soname,{name}", name=name, folder=runtimes)
            source = "#include <stdlib.h>\nextern int hip;\n"
            source += f"void tutti_open_backend(void) {{ _Exit(hip + {major}); }}"
            if major > 5:
                module = modules / f"libtutti_hip{major}.so"
                self.compile(source, "-shared", "-fPIC", runtime, name=module)
                self.addCleanup(module.unlink)
        (runtimes / "libamdhip64.so.8").write_text("a broken runtime")
        source = "#include <nccl.h>\nint main(void) { ncclComm_t comm; return ncclCommInitAll(&comm, 1, 0); }"
        program = self.compile(source, *self.pkg_config("--cflags", "--libs"))
        variables = {
            "TUTTI_BACKEND": "hip",
            "NCCL_DEBUG": "WARN",
            "LD_LIBRARY_PATH": f"{runtimes}:{self.lib}",
        }

        self.assertEqual(attempt(program, **variables).returncode, 7)
        self.assertEqual(attempt(program, **variables, LD_PRELOAD="libamdhip64.so.6").returncode, 6)
        result = attempt(program, **variables, LD_PRELOAD="libamdhip64.so.5")
        self.assertIn(f"libtutti_hip5.so is not installed in {modules}", result.stdout + result.stderr)

    def test_the_man_page_has_every_option(self):
        page = (self.prefix / "share/man/man1/tutti.1").read_text().replace("\\-", "-")
        self.assertLessEqual({"bench", "run"}, set(self.commands))
        for command in self.commands:
            section = page.split(f'.SH "TUTTI {command.upper()}"')[1].split("\n.SH")[0]
            tags = re.findall(r"^\.TP\n\\fB\\&(?:-\w,)? *(--[a-z-]+)", section, re.M)
            self.assertEqual(set(tags), self.options_of(command))

    def test_the_shell_completes_commands_and_options(self):
        def complete(*words):
            script = (
                'source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _tutti "$1"; echo "${COMPREPLY[@]}"'
            )
            file = self.prefix / "share/bash-completion/completions/tutti"
            return set(output("bash", "-c", script, file, self.tutti, *words).split())

        self.assertEqual(complete(""), {*self.commands, "--help", "--version"})
        self.assertEqual(complete("be"), {"bench"})
        for command in self.commands:
            self.assertEqual(complete(command, "--"), self.options_of(command))
        self.assertEqual(complete("run", "--", "python", "--"), set())


# The kernels for GPUs take minutes, and do not depend on who builds them.
NO_GPU = ("-DTUTTI_CUDA=OFF", "-DTUTTI_HIP=OFF")


class FromSource(Case):
    def test_add_subdirectory_brings_only_the_library(self):
        build = self.configure_consumer("add_subdirectory", f"-DSOURCE={ROOT}", *NO_GPU)
        cache = (build / "CMakeCache.txt").read_text()
        self.assertIn("\nCMAKE_BUILD_TYPE:STRING=\n", cache)
        self.assertNotRegex(cache, "CLI11|GTest")
        output("cmake", "--install", build, "--prefix", build / "prefix")
        self.assertFalse((build / "prefix").exists())

    @unittest.skipUnless(os.environ.get("LONG_TESTS"), "it builds the library again: set LONG_TESTS=1")
    def test_fetch_content_builds_the_last_commit(self):
        commit = output("git", "-C", ROOT, "rev-parse", "HEAD").strip()
        self.check_consumer("FetchContent", f"-DSOURCE={ROOT.as_uri()}", f"-DTAG={commit}", *NO_GPU)


if __name__ == "__main__":
    unittest.main()
