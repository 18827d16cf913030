"""`tutti bench` on CPU ranks, as a user runs it. The arguments are the program and the faulty library."""

import json
import os
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from xml.etree import ElementTree

sys.path.append(str(Path(__file__).parents[1] / "support"))
from ports import reserve_port

TUTTI, FAULTY = sys.argv[1:3]
ENVIRONMENT = os.environ | {"TUTTI_BACKEND": "cpu", "NCCL_SOCKET_IFNAME": "lo", "TUTTI_SECRET": "test"}
QUICK = ["--iterations", "1", "--batches", "1"]


def start(*arguments, **variables):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([TUTTI, "bench", *arguments], env=ENVIRONMENT | variables, text=True, **pipes)


class Bench(unittest.TestCase):
    def finish(self, process, status=0):
        output, errors = process.communicate(timeout=200)
        self.assertEqual(process.returncode, status, output + errors)
        return output, errors

    def measure(self, *arguments, status=0):
        return json.loads(self.finish(start("--json", *QUICK, *arguments), status)[0])

    def test_prints_the_columns_of_nccl_tests(self):
        output, _ = self.finish(start("-e", "2K"))
        rows = [line.split() for line in output.splitlines() if not line.startswith("#")]
        self.assertEqual([row[0] for row in rows], ["8", "32", "128", "512", "2048"])
        self.assertEqual(rows[-1][1:5] + rows[-1][8:], ["512", "float32", "sum", "-1", "0"])
        bandwidth = 2048 / float(rows[-1][5]) / 1000
        self.assertAlmostEqual(float(rows[-1][6]), bandwidth, delta=0.01 + 0.05 * bandwidth)
        self.assertRegex(output, r"Init to first result: tutti \d+ ms")

    def test_checks_every_collective_in_every_arrangement(self):
        for arrangement in [
            [],
            ["--processes", "--bind"],
            ["--processes", "--register"],
            ["--in-place", "--offset", "4", "--group", "3", "--root", "2"],
        ]:
            with self.subTest(arrangement):
                report = self.measure("-c", "all", "-n", "3", "-s", "100,20000", *arrangement)
                self.assertEqual([cell["tutti"]["wrong"] for cell in report["cells"]], [0] * 20)

    def test_checks_puts_and_collectives_in_windows(self):
        for arrangement in [
            ["--hosts", "2"],
            ["--processes", "--offset", "4", "--group", "2", "--root", "2"],
        ]:
            with self.subTest(arrangement):
                report = self.measure("--windows", "-c", "all", "-n", "3", "-s", "20000", *arrangement)
                self.assertIn("symmetric windows", report["setup"])
                self.assertEqual([cell["collective"] for cell in report["cells"][-2:]], ["put", "ping_pong"])
                self.assertEqual([cell["tutti"]["wrong"] for cell in report["cells"]], [0] * 12)

    def test_a_put_that_brings_no_data_or_is_refused_fails_the_run(self):
        libraries = [
            "--tutti",
            FAULTY,
            "--variant",
            "FAULT=idle",
            "--lib",
            FAULTY,
            "--peer-env",
            "FAULT=error",
        ]
        report = self.measure("--windows", "-c", "put,ping_pong", "-s", "4K", *libraries, status=1)
        wrong = [[cell[name]["wrong"] for name in ["tutti", "tutti2"]] for cell in report["cells"]]
        self.assertEqual(wrong, [[0, 2 * 1024], [0, 2 * 2 * 1024]])
        self.assertRegex(report["problems"][0], "peer FAULT=error: put, .*ncclPutSignal failed")

    def test_times_a_call_behind_other_work(self):
        output, _ = self.finish(start("--json", "-s", "1K", "--hosts", "2", "--after", "1", "--batches", "1"))
        report = json.loads(output)
        self.assertIn("after 1 ms of other work", report["setup"])
        self.assertEqual(report["cells"][0]["tutti"]["wrong"], 0)

    def test_checks_buffers_of_several_tiles(self):
        report = self.measure("-c", "reduce_scatter", "-s", "4500000")
        self.assertEqual(report["cells"][0]["tutti"]["wrong"], 0)

    def test_expects_what_the_library_gives_for_every_type_and_operator(self):
        report = self.measure("-n", "1,3", "-s", "512", "-d", "all", "-o", "all")
        self.assertEqual([cell["tutti"]["wrong"] for cell in report["cells"]], [0] * 120)

    def test_one_wrong_bit_or_a_call_that_does_nothing_fails_the_run(self):
        faults = ["--variant", "FAULT=flip", "--variant", "FAULT=idle"]
        report = self.measure("--tutti", FAULTY, "-s", "4K", *faults, status=1)
        wrong = [report["cells"][0][name]["wrong"] for name in ["tutti", "tutti2", "tutti3"]]
        self.assertEqual(wrong, [0, 2 * 2, 2 * 2 * 1024])  # two checked runs on two ranks

    def test_a_failing_peer_costs_only_that_cell(self):
        for fault, reason in {
            "hang": "hung during a lone call",
            "crash": "signal 9",
            "error": "all_reduce failed",
        }.items():
            with self.subTest(fault):
                peer = ["--lib", FAULTY, "--peer-env", f"FAULT@2={fault}", "--timeout", "3"]
                report = self.measure("-s", "1K,4K,8K", *peer, status=1)
                self.assertEqual([cell["peer"] is None for cell in report["cells"]], [False, True, False])
                self.assertRegex(report["problems"][0], f"peer FAULT={fault}: .*4 KiB: .*{reason}")

    def test_a_peer_keeps_its_best_try_and_is_compared_and_drawn(self):
        with tempfile.TemporaryDirectory() as folder:
            plot = Path(folder, "plot.svg")
            peer = ["--lib", FAULTY, "--peer-try", "FAULT=error"]
            report = self.measure("-s", "1K,4K", *peer, "--variant", 'ODD=<"&>', "--plot", plot)
            dots = ElementTree.parse(plot).findall(".//{*}circle")
        self.assertEqual(len(dots), 2 * 3 * 2)  # panels, columns, sizes
        ratios = [cell["peer"]["time_us"] / cell["tutti"]["time_us"] for cell in report["cells"]]
        self.assertAlmostEqual(report["comparisons"][0]["worst_ratio"] / min(ratios), 1, places=3)

    def test_any_bytes_stay_text_in_the_json_the_plot_and_the_table(self):
        odd = "<&]]>\\\"'\x01\x1b[2J\udcff\udcc0é\uffff\n#"
        with tempfile.TemporaryDirectory() as folder:
            library, report, plot = (Path(folder, name) for name in (f"lib{odd}.so", "json", "svg"))
            library.symlink_to(FAULTY)
            options = ["-s", "1K", "--lib", library, "--json-file", report, "--plot", plot]
            table, _ = self.finish(start(*QUICK, *options, LD_LIBRARY_PATH=Path(TUTTI).parents[1] / "lib"))
            peer = json.loads(report.read_text(encoding="utf-8"))["columns"][1]
            words = "".join(ElementTree.parse(plot).getroot().itertext())
        self.assertEqual(peer["library"], re.sub("[\udc00-\udcff]", "\ufffd", str(library)))
        shown = "lib<&]]>\\\"'\\x01\\x1b[2J\ufffd\ufffdé\\xef\\xbf\\xbf\\x0a#.so"
        self.assertIn(shown, words)
        self.assertIn(shown, table)

    def test_takes_its_rank_from_a_launcher(self):
        launchers = [
            ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
            ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
            ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"),
        ]
        for rank_name, *size_names in launchers:
            with self.subTest(rank_name):
                job = dict.fromkeys(size_names, "3") | {"MASTER_PORT": str(reserve_port())}
                ranks = [start("--json", "-s", "1K", *QUICK, **job, **{rank_name: rank}) for rank in "012"]
                outputs = [self.finish(rank)[0] for rank in ranks]
                self.assertEqual(json.loads(outputs[0])["cells"][0]["ranks"], 3)
                self.assertEqual(outputs[1:], ["", ""])

    def test_names_the_cause_of_bad_input(self):
        for arguments, status, cause in [
            ("--no-such-flag", 2, "--no-such-flag"),
            ("-c allreduse", 2, "unknown collective 'allreduse'"),
            ("-c put", 2, "put needs --windows"),
            ("-s 4X", 2, "'4X' is not a size"),
            ("-b 2M -e 1M", 2, "is above"),
            ("-c reduce -r 2", 2, "--root 2"),
            ("-c \x1b[2J\udcff", 2, "unknown collective '\\x1b[2J\ufffd'"),
            ("--offset 2", 2, "whole number of float32"),
            ("--variant X", 2, "'X' is not a setting"),
            ("--lib /no/such.so", 1, "cannot read /no/such.so"),
            ("--tutti libm.so.6", 1, "lacks ncclGetVersion"),
            ("--plot /no/such.svg", 1, "cannot write /no/such.svg"),
        ]:
            with self.subTest(arguments):
                self.assertIn(cause, self.finish(start(*arguments.split()), status)[1])


unittest.main(argv=sys.argv[:1] + sys.argv[3:])
