"""Jobs between hosts with firewalls, dead rails and odd names. The argument is the program.

The hosts are network namespaces inside one of the test's own, so nothing reaches another machine."""

import os
import re
import subprocess
import sys
import unittest

TUTTI = sys.argv[1]
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "NCCL_SOCKET_IFNAME"} | {
    "PATH": os.environ["PATH"] + ":/usr/sbin",
    "TUTTI": TUTTI,
    "TUTTI_BACKEND": "cpu",
    "TUTTI_SECRET": "hunter2",
    "MASTER_ADDR": "10.0.0.1",
    "WORLD_SIZE": "2",
}
SITE = """
    set -e
    mount -t tmpfs none /run
    ip netns add h0 && ip netns add h1
    cable() {  # NAME, and the first three numbers of its subnet
      ip -n h0 link add $1 up type veth peer name $1 netns h1 && ip -n h1 link set $1 up
      ip -n h0 address add $2.1/24 dev $1 && ip -n h1 address add $2.2/24 dev $1
    }
    filter() {  # HOST, and a rule for the packets that it receives
      ip netns exec $1 nft "table inet site { chain input { type filter hook input priority 0; $2; }; }"
    }
    rank() { number=$1 && shift && RANK=$number NCCL_HOSTID=h$number ip netns exec h$number "$@"; }
    both() { rank 1 "$@" & rank 0 "$@" && wait $!; }
    ip -n h0 link set lo up && ip -n h1 link set lo up
    filter h0 "udp dport 9 drop"
    echo the site is ready
"""
# LeakSanitizer finds the threads to stop in /proc, which must therefore belong to the new namespace.
NAMESPACES = ["--map-root-user", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
INSIDE = ["unshare", *NAMESPACES, "sh", "-c"]
BENCH = '"$TUTTI" bench -s 1K --iterations 1 --batches 1'
DOCTOR = '"$TUTTI" doctor'
ETH0 = "cable eth0 10.0.0\n"


class Site(unittest.TestCase):
    def play(self, script, status=0, **variables):
        done = subprocess.run(
            [*INSIDE, SITE + script],
            env=ENVIRONMENT | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=120,
            check=False,
        )
        if "the site is ready" not in done.stdout:
            self.skipTest(f"cannot make the network: {done.stdout}")
        self.assertIn(done.returncode, status if isinstance(status, tuple) else [status], done.stdout)
        return done.stdout


class Paths(Site):
    def assert_connected(self, script, **variables):
        """On a busy machine one direction may well lag behind the other, which the doctor reports."""
        said = self.play(script, (0, 1), **variables)
        self.assertIn("the all-reduce on 2 cpu ranks gave the right sums", said)
        problems = re.findall(r"^ +problem .*", said, re.MULTILINE)
        self.assertEqual([line for line in problems if " is slow: " not in line], [], said)

    def test_a_job_fits_through_a_firewall_that_opens_only_the_port_range(self):
        rule = "iifname eth0 tcp flags == syn tcp dport != 40000-40003 reject with icmpx admin-prohibited"
        script = f"{ETH0} filter h0 '{rule}' && filter h1 '{rule}' && both {BENCH}"
        for interface in ("", "eth0"):
            self.play(script, TUTTI_PORT_RANGE="40000-40003", NCCL_SOCKET_IFNAME=interface)

    def test_a_range_without_a_free_port_is_named(self):
        said = self.play(f"{ETH0} rank 0 {DOCTOR}", 1, TUTTI_PORT_RANGE="40000-40000")
        self.assertIn("no port of TUTTI_PORT_RANGE=40000-40000 is free", said)

    def test_the_one_interface_that_carries_tcp_is_found_among_a_dozen_rails(self):
        script = f"""
            for i in $(seq 12); do cable ib$i 10.$i.$i; done
            {ETH0}
            for host in h0 h1; do filter $host 'iifname "ib*" meta l4proto tcp drop'; done
            both {DOCTOR} --timeout 20"""
        self.assert_connected(script)

    def test_the_interface_with_the_default_route_of_ipv6_is_offered_ahead_of_the_rails(self):
        script = f"""
            for i in $(seq 50); do cable ib$i 10.1.$i; done
            {ETH0}
            for i in 0 1; do
              ip -n h$i address flush dev eth0 && ip -n h$i address add fd00::$((i + 1))/64 dev eth0 nodad
              ip -n h$i -6 route add default dev eth0
              filter h$i 'iifname "ib*" meta l4proto tcp drop'
            done
            both {DOCTOR} --timeout 20"""
        self.assert_connected(script, MASTER_ADDR="fd00::1")

    def test_rank_0_is_reached_although_its_name_is_loopback_on_its_own_host(self):
        script = f"""
            {ETH0}
            echo 127.0.1.1 gpu-01 > /run/hosts0 && echo 10.0.0.1 gpu-01 > /run/hosts1
            echo hosts: files > /run/nsswitch && mount --bind /run/nsswitch /etc/nsswitch.conf
            both sh -c 'mount --bind /run/hosts$RANK /etc/hosts && {BENCH}'"""
        self.play(script, MASTER_ADDR="gpu-01")


class Obstacles(Site):
    """Rank 1 runs the doctor alone. Where waiting cannot help, its timeout is longer than the test's."""

    def diagnose(self, fault, timeout):
        said = self.play(f"{ETH0}{fault}\nrank 1 {DOCTOR} --timeout {timeout}", 1)
        self.assertIn("10.0.0.1:29500: ", said)
        named = {"firewall": "firewall", "interface": "wrong interface", "dead": "peer is dead|host is down,"}
        return {name for name, words in named.items() if re.search(words, said)}, said

    def test_a_firewall_that_drops(self):
        self.assertEqual(self.diagnose("filter h0 'meta l4proto tcp drop'", 1)[0], {"firewall"})

    def test_a_firewall_that_pretends_that_the_port_is_closed(self):
        self.assertEqual(self.diagnose("filter h0 'meta l4proto tcp reject'", 1)[0], {"firewall"})

    def test_a_firewall_that_prohibits_at_once(self):
        fault = "filter h0 'meta l4proto tcp reject with icmpx admin-prohibited'"
        self.assertEqual(self.diagnose(fault, 1000)[0], {"firewall"})

    def test_a_firewall_that_lets_calls_out_but_not_in_is_named_on_its_own_host(self):
        """Rank 0 nearly always calls first. If rank 1 does, init passes, and only the data cannot."""
        fault = "filter h1 'iifname eth0 tcp flags == syn drop'"
        for _ in range(3):
            said = self.play(f"{ETH0}{fault}\nrank 0 {DOCTOR} --timeout 6 & rank 1 {DOCTOR} --timeout 3", 1)
            if not re.search(r"rank 0 \(h0\) to rank 1 \(h1\) is broken: .*\n.* firewalls", said):
                break
        self.assertRegex(said, r"cannot connect to rank 0 \(h0\): .* a firewall in front of this host")

    def test_a_wrong_interface_at_once(self):
        causes, said = self.diagnose("ip -n h1 link delete eth0 && cable eth1 10.9.9", 1000)
        self.assertEqual(causes, {"interface"})
        self.assertIn("Network is unreachable", said)

    def test_a_dead_process(self):
        causes, said = self.diagnose("", 1)
        self.assertEqual(causes, {"dead"})
        self.assertIn("Connection refused", said)

    def test_a_dead_host(self):
        fault = """ip -n h0 address flush dev eth0
            ip netns exec h1 sh -c 'echo 20 > /proc/sys/net/ipv4/neigh/eth0/retrans_time_ms'"""
        self.assertEqual(self.diagnose(fault, 1)[0], {"dead"})

    def test_a_stopped_process(self):
        fault = """RANK=0 ip netns exec h0 "$TUTTI" doctor &
            until ip netns exec h0 ss -tln | grep -q :29500; do sleep 0.05; done
            kill -STOP $!"""
        causes, said = self.diagnose(fault, 1)
        self.assertEqual(causes, set())
        self.assertIn("The peer is stopped", said)


unittest.main(argv=sys.argv[:1] + sys.argv[2:])
