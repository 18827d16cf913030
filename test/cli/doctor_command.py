"""`tutti doctor` and `tutti tune`, as a user runs them. The argument is the program."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "support"))
from ports import reserve_port

TUTTI = sys.argv[1]
ENVIRONMENT = os.environ | {"TUTTI_BACKEND": "cpu", "NCCL_SOCKET_IFNAME": "lo", "TUTTI_SECRET": "hunter2"}
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "errors": "surrogateescape"}
SAMPLE = Path(__file__).parents[1] / "common/schedule/version-1.tune"


def start(*arguments, before=(), **variables):
    return subprocess.Popen([*before, TUTTI, *arguments], env=ENVIRONMENT | variables, **PIPES)


def launch(variables_by_rank, *arguments):
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(reserve_port())}
    job["WORLD_SIZE"] = str(len(variables_by_rank))
    return [start(*arguments, RANK=str(rank), **job, **own) for rank, own in enumerate(variables_by_rank)]


def said(report, verdict):
    return "\n".join(
        f"{one['check']}: {one['text']}" for one in report["checks"] if one["verdict"] == verdict
    )


class Command(unittest.TestCase):
    def setUp(self):
        self.folder = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.folder)

    def finish(self, process, status=0):
        output, errors = process.communicate(timeout=200)
        self.assertIn(process.returncode, status if isinstance(status, tuple) else [status], output + errors)
        return output, errors


class Doctor(Command):
    def examine(self, status=0, **variables):
        report = json.loads(self.finish(start("doctor", "--json", **variables), status)[0].encode())
        self.assertEqual(report["passed"], status == 0)
        return report

    def test_describes_a_healthy_host_and_where_each_setting_came_from(self):
        conf = self.folder / "conf"
        conf.write_text("\nNCCL_BUFFSIZE=1M\nNCCL_COLLNET_ENABLE=1\n")
        output, _ = self.finish(start("doctor", NCCL_CONF_FILE=conf))
        for line in [
            r"cpu +in use",
            r"lo +TCP +127.0.0.1, in use",
            r"Machine\n +\w",
            rf"NCCL_BUFFSIZE=1048576 \({conf}:2\)",
            r"TUTTI_BACKEND=cpu \(environment\)",
            r"without effect: .*NCCL_COLLNET_ENABLE",
            r"ok +collective: the all-reduce on 2 cpu ranks gave the right sums",
            r"Healthy",
        ]:
            self.assertRegex(output, line)
        self.assertNotIn("hunter2", output)

    def test_json_survives_the_log_and_any_bytes_and_a_bad_value_only_warns(self):
        report = self.examine(NCCL_DEBUG="INFO", NCCL_BUFFSIZE="a\udcff", TUTTI_TUNE_FILE="/no/such")
        self.assertRegex(said(report, "warning"), "NCCL_BUFFSIZE=a.*\n.*TUTTI_TUNE_FILE=/no/such is ignored")
        self.assertIn({"name": "TUTTI_ZERO_COPY", "value": "1", "origin": "default"}, report["settings"])
        self.assertEqual(
            [(link["from"], link["by"]) for link in report["links"]], [(0, "peer access"), (1, "peer access")]
        )

    def test_checks_the_folders_that_jobs_write_to_and_leaves_no_trace(self):
        report = self.examine(TUTTI_TRACE=str(self.folder / "new/trace"), TUTTI_FAILURE_FOLDER="/dev/null/x")
        warnings = said(report, "warning")
        self.assertIn("TUTTI_FAILURE_FOLDER=/dev/null/x cannot be written: Not a directory", warnings)
        self.assertNotIn("TUTTI_TRACE", warnings)
        self.assertFalse((self.folder / "new").exists())

    def test_a_real_problem_fails_the_run_and_is_named(self):
        (self.folder / "topology").write_text("<system version='1'/>")
        hidden = {"CUDA_VISIBLE_DEVICES": "-1"}
        for variables, cause in [
            ({"TUTTI_BACKEND": "cuda", **hidden}, "back end: the cuda back end is not usable"),
            ({"NCCL_SOCKET_IFNAME": "nosuch0"}, "network: .*nosuch0"),
            ({"NCCL_NET": "IB", "NCCL_IB_DISABLE": "1"}, "collective: .*NCCL_NET=IB"),
            ({"TUTTI_TOPO_FILE": "/no/such"}, "topology: cannot read TUTTI_TOPO_FILE=/no/such"),
            ({"TUTTI_TOPO_FILE": self.folder / "topology"}, "collective: .*not valid hwloc XML"),
        ]:
            with self.subTest(variables):
                self.assertRegex(said(self.examine(1, **variables), "problem"), cause)

    def test_reads_the_limits_of_the_process(self):
        report = self.examine(before=["sh", "-c", 'ulimit -n 200 && exec "$@"', "sh"])
        self.assertIn("descriptors: the limit is 200", said(report, "warning"))

    def test_under_a_launcher_tests_every_link_and_hears_from_every_host(self):
        hosts = [{"NCCL_HOSTID": "a"}, {"NCCL_HOSTID": "a"}, {"NCCL_HOSTID": "b", "NCCL_IB_TC": "x"}]
        # On a busy machine one link may well lag behind the others.
        outputs = [self.finish(rank, (0, 1))[0] for rank in launch(hosts, "doctor", "--json")]
        self.assertEqual(outputs[1:], ["", ""])
        report = json.loads(outputs[0])
        ways = {f"{link['from']}{link['to']}": link["error"] or link["by"] for link in report["links"]}
        near = dict.fromkeys(["01", "10"], "peer access")
        self.assertEqual(ways, near | dict.fromkeys(["02", "20", "12", "21"], "network"))
        self.assertIn("settings: on b, NCCL_IB_TC=x", said(report, "warning"))
        self.assertIn("all-reduce on 3 cpu ranks", said(report, "ok"))

    def test_names_a_rank_that_never_comes(self):
        first, second = launch([{}, {"NCCL_SOCKET_IFNAME": "nosuch0"}], "doctor", "--timeout", "0.5")
        self.assertRegex(self.finish(first, 1)[0], r"problem +collective: .*rank 1")
        self.assertIn("nosuch0", self.finish(second, 1)[1])

    def test_runs_on_a_gpu(self):
        if not any(map(os.path.exists, ["/dev/nvidiactl", "/dev/kfd"])):
            self.skipTest("no GPU")
        report = self.examine(TUTTI_BACKEND="auto")
        self.assertNotEqual(report["gpus"], [])
        self.assertIn(f"{report['backend']} ranks gave the right sums", said(report, "ok"))


class Cluster(Command):
    """Hosts are network namespaces on a bridge, all inside one of this test's own."""

    def examine(self, hosts, fault):
        script = f"""
            set -e
            mount -t tmpfs none /run
            ip link add switch type bridge && ip link set switch up
            for i in $(seq 0 {hosts - 1}); do
              ip netns add h$i && ip link add port$i type veth peer name eth0 netns h$i
              ip link set port$i master switch up
              ip -n h$i address add 10.0.0.1$i/24 dev eth0
              ip -n h$i link set eth0 up && ip -n h$i link set lo up
            done
            {fault}
            touch {self.folder}/ready
            for i in $(seq 1 {hosts - 1}); do RANK=$i NCCL_HOSTID=h$i ip netns exec h$i "$@" & done
            RANK=0 NCCL_HOSTID=h0 ip netns exec h0 "$@" || failed=$?
            wait
            exit $failed"""
        job = {"WORLD_SIZE": str(hosts), "MASTER_ADDR": "10.0.0.10", "NCCL_SOCKET_IFNAME": "eth0"}
        inside = ["unshare", "--map-root-user", "--net", "--mount", "sh", "-c", script, "sh"]
        path = os.environ["PATH"] + ":/usr/sbin"
        process = start(
            "doctor",
            "--json",
            "--timeout",
            "8",
            before=inside,
            PATH=path,
            NCCL_SOCKET_FAMILY="AF_INET",
            **job,
        )
        output, errors = self.finish(process, (0, 1, 2))
        if not (self.folder / "ready").exists():
            self.skipTest(f"cannot make the network: {errors}")
        self.assertEqual(process.returncode, 1, output + errors)
        return json.loads(output), errors

    def test_names_the_slow_links(self):
        report, _ = self.examine(3, "tc -n h2 qdisc add dev eth0 root tbf rate 100mbit burst 256k limit 8m")
        for peer in "01":
            self.assertIn(f"rank 2 (h2) to rank {peer} (h{peer}) is slow", said(report, "problem"))

    def test_names_a_broken_link_and_still_tests_the_others(self):
        cut = "ip -n h1 route add unreachable 10.0.0.14 && ip -n h4 route add unreachable 10.0.0.11"
        report, errors = self.examine(6, cut)
        broken = [(link["from"], link["to"]) for link in report["links"] if link["error"]]
        self.assertEqual((broken, len(report["links"])), ([(1, 4), (4, 1)], 30), errors)
        self.assertIn("rank 1 (h1) to rank 4 (h4) is broken", said(report, "problem"))
        self.assertIn(
            "wrong interface", next(one for one in report["checks"] if one["check"] == "links")["remedy"]
        )


class Tune(Command):
    QUICK = ("-b", "4K", "-e", "4K")

    def test_adds_its_job_to_a_file_that_the_library_then_reads(self):
        file = Path(shutil.copy(SAMPLE, self.folder))
        link = self.folder / "link"
        link.symlink_to(file)
        output, _ = self.finish(start("tune", *self.QUICK, link))
        self.assertRegex(output, r"\d times as fast as before")
        self.assertRegex(
            file.read_text(), r"^tutti-tune 1\njob cpu ranks 2 hosts 1\n(  \w+ \w+\n){5}job cpu ranks 3"
        )
        _, log = self.finish(
            start("bench", "-s", "8", "--batches", "1", TUTTI_TUNE_FILE=file, NCCL_DEBUG="INFO")
        )
        self.assertIn("has the switch points for 2 cpu ranks", log)

    def test_under_a_launcher_counts_the_hosts_and_rank_0_writes(self):
        file = self.folder / "new"
        ranks = launch([{"NCCL_HOSTID": host} for host in "aab"], "tune", "-e", "64", file)
        self.assertEqual([bool(self.finish(rank)[0]) for rank in ranks], [True, False, False])
        self.assertRegex(
            file.read_text(), r"job cpu ranks 3 hosts 2\n(  \w+ (ring|tree|hierarchical)\n){5}end"
        )

    def test_all_ranks_follow_the_file_of_rank_0(self):
        cells = ["bench", "-c", "all", "-s", "64,1K,64K", "--iterations", "1", "--batches", "1"]
        files = [SAMPLE, "", self.folder / "absent"]
        ranks = launch([{"TUTTI_TUNE_FILE": file, "NCCL_DEBUG": "INFO"} for file in files], *cells)
        logs = [self.finish(rank)[1] for rank in ranks]
        self.assertEqual(["whose switch points hold" in log for log in logs], [False, True, True])
        self.assertIn("absent is ignored: it cannot be read", logs[2])

    def test_leaves_other_files_alone_and_names_the_cause(self):
        notes = self.folder / "notes"
        notes.write_text("mine\n")
        os.mkfifo(self.folder / "pipe")
        for arguments, status, cause in [
            ([notes], 1, "left alone: line 1: expected 'tutti-tune'"),
            ([self.folder / "pipe"], 1, "left alone"),
            ([self.folder / "no/such"], 1, "cannot write"),
            (["-n", "1", notes], 2, "--ranks"),
            (["-e", "4X", self.folder / "new"], 2, "'4X' is not a size"),
        ]:
            with self.subTest(arguments):
                self.assertIn(cause, self.finish(start("tune", *arguments), status)[1])
        self.assertEqual((notes.read_text(), sorted(os.listdir(self.folder))), ("mine\n", ["notes", "pipe"]))


unittest.main(argv=sys.argv[:1] + sys.argv[2:])
