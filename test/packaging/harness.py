"""What the tests of the installed tree and of the packages share."""

import os
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ["BUILD"]).resolve()
EXAMPLE = ROOT / "examples/all_reduce.c"
SUMMED = "2 ranks summed 1000 floats: 0 wrong\n"
BENCH = ("bench", "--sizes", "4K", "--batches", "1")


def attempt(*command, **variables):
    environment = os.environ | {"NCCL_SOCKET_IFNAME": "lo", "TUTTI_BACKEND": "cpu"} | variables
    return subprocess.run(command, env=environment, text=True, capture_output=True, check=False)


def output(*command, **variables):
    result = attempt(*command, **variables)
    assert result.returncode == 0, f"{command} ended with {result.returncode}\n{result.stdout}{result.stderr}"
    return result.stdout


class Case(unittest.TestCase):
    @classmethod
    def new_folder(cls):
        folder = tempfile.TemporaryDirectory()
        cls.addClassCleanup(folder.cleanup)
        return Path(folder.name).resolve()

    def configure_consumer(self, way, *options):
        project = self.new_folder()
        build = project / "build"
        shutil.copy(ROOT / "test/packaging/consumer.cmake", project / "CMakeLists.txt")
        output("cmake", "-S", project, "-B", build, f"-DWAY={way}", f"-DPROGRAM={EXAMPLE}", *options)
        return build

    def check_consumer(self, way, *options):
        build = self.configure_consumer(way, *options)
        output("cmake", "--build", build, "--parallel", os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", "2"))
        self.assertEqual(output(build / "consumer"), SUMMED)
        return build / "consumer"
