"""Hosts on one machine, and the switch between them.

A host has its own network stack, name, process ids, /dev/shm and /tmp. Its one cable is a veth
pair, whose other end is in this process's namespace. Nothing has a route beyond the hosts' subnet.
"""

import heapq
import itertools
import os
import random
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

NAMES = ["s3", "web", "node0", "node1", "node2"]
HOME = Path("/tmp/home")

_EVERY_PROTOCOL, _SOL_PACKET, _PACKET_VNET_HDR, _VNET_HDR_BYTES = 3, 263, 15, 10
_BOOT = """
set -e
hostname "$1"
mount --bind "$2/hosts" /etc/hosts
mount --bind "$2/nsswitch.conf" /etc/nsswitch.conf
disk=$2/disk
shift 2
for shared; do mkdir -p "$disk/$shared"; mount --bind "/tmp/$shared" "$disk/$shared"; done
mount --rbind "$disk" /tmp
mount -t tmpfs tmpfs /dev/shm
ip link set lo up
echo up
while :; do sleep 1000; done
"""


def address_of(name):
    return f"10.77.0.{NAMES.index(name) + 1}"


def _mac_of(name):
    return bytes([2, 0, 0, 0, 0, NAMES.index(name) + 1])


class Switch(threading.Thread):
    """Forwards Ethernet frames, late or not at all. Unlike tc's netem, it needs no kernel module.

    The hosts' own TCP stacks meet the delay and the loss. A partition drops every frame, so nobody
    is told of it.
    """

    def __init__(self, seed):
        super().__init__(daemon=True)
        self.delay = self.loss = 0.0
        self.forwarded = self.lost = 0
        self._rng, self._order = random.Random(seed), itertools.count()
        self._selector, self._ports, self._cuts = selectors.EpollSelector(), {}, set()

    def plug(self, name, interface):
        port = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
        # With this header, a frame may lack its checksum and exceed the MTU, as those of a veth do.
        port.setsockopt(_SOL_PACKET, _PACKET_VNET_HDR, 1)
        port.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 23)
        port.bind((interface, _EVERY_PROTOCOL))
        port.setblocking(False)
        self._ports[name] = port
        self._selector.register(port, selectors.EVENT_READ, name)

    def unplug(self, name):
        port = self._ports.pop(name)
        self._selector.unregister(port)
        port.close()

    def cut(self, name, others=NAMES):
        self._cuts = self._cuts | {frozenset((name, other)) for other in others}

    def heal(self):
        self._cuts = set()

    def run(self):
        waiting = []
        while True:
            for key, _ in self._selector.select(0.001 if waiting else 0.1):
                with suppress(OSError):  # It has no more frames, or has been unplugged.
                    while True:
                        self._accept(key.data, *key.fileobj.recvfrom(1 << 17), waiting)
            while waiting and waiting[0][0] <= time.monotonic():
                _, _, target, frame = heapq.heappop(waiting)
                with suppress(KeyError, OSError):
                    self._ports[target].send(frame)
                    self.forwarded += 1

    def _accept(self, source, frame, details, waiting):
        if details[2] == socket.PACKET_OUTGOING:
            return
        if self._rng.random() < self.loss:
            self.lost += 1
            return
        mac = frame[_VNET_HDR_BYTES : _VNET_HDR_BYTES + 6]
        for target in NAMES:
            is_for_it = mac in (_mac_of(target), b"\xff" * 6) and target != source
            if is_for_it and frozenset((source, target)) not in self._cuts:
                due = time.monotonic() + self.delay
                heapq.heappush(waiting, (due, next(self._order), target, frame))


class Host:
    """Its /tmp is a disk of its own. All hosts share `folder`, and the programs that they run."""

    _cables = itertools.count()

    def __init__(self, name, switch, folder, environment):
        self.name, self.address = name, address_of(name)
        self._switch, self._folder, self._own = switch, folder, folder / "hosts" / name
        self._environment, self._init = environment, None
        (self._own / "disk" / HOME.name).mkdir(parents=True)
        # As on Debian, a host's own name is a loopback address.
        lines = [f"{'127.0.1.1' if each == name else address_of(each)} {each}\n" for each in NAMES]
        (self._own / "hosts").write_text("".join(["127.0.0.1 localhost\n", *lines]))
        (self._own / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")

    def boot(self):
        if self._init is not None:
            return
        spaces = ["--net", "--uts", "--ipc", "--mount", "--pid", "--mount-proc"]
        script = ["sh", "-c", _BOOT, "sh", self.name, self._own, *_shared_in_tmp(self._folder)]
        self._holder = subprocess.Popen(
            ["unshare", *spaces, "--fork", "--kill-child", *script],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        if (said := self._holder.stdout.readline()) != b"up\n":
            raise RuntimeError(f"cannot make the host {self.name}: {said.decode()}")
        self._init = psutil.Process(self._holder.pid).children()[0].pid
        cable, mac = f"cable{next(self._cables)}", _mac_of(self.name).hex(":")
        _ip(
            f"link add {cable} type veth peer name eth0 address {mac} netns {self._init}",
            f"link set {cable} up",
        )
        self._switch.plug(self.name, cable)
        inside = ["nsenter", "--target", str(self._init), "--net"]
        _ip(f"address add {self.address}/24 dev eth0", "link set eth0 up", prefix=inside)

    def start(self, log, *command):
        """The process's output goes to its attribute `log`, a path."""
        enter = ["nsenter", "--target", self._init, "--net", "--uts", "--ipc", "--mount", "--pid"]
        path = self._folder / "logs" / f"{log}-{self.name}.log"
        path.parent.mkdir(exist_ok=True)
        with open(path, "ab") as output:
            process = subprocess.Popen(
                list(map(str, [*enter, "env", f"--chdir={HOME}", *command])),
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        process.log = path
        return process

    def kill(self):
        """A power cut. The cable goes first, so no connection is reset; the disk is kept."""
        if self._init is not None:
            self._switch.unplug(self.name)
            os.kill(self._init, signal.SIGKILL)  # The kernel then kills the host's other processes.
            self._holder.communicate()
            self._init = None


def _shared_in_tmp(folder):
    needed = [folder, __file__, sys.executable, *sys.path, *os.get_exec_path()]
    paths = [Path(os.path.abspath(each)) for each in needed if os.path.exists(each)]
    return {path.parts[2] for path in paths if Path("/tmp") in path.parents}


def _ip(*commands, prefix=()):
    subprocess.run([*prefix, "ip", "-batch", "-"], input="\n".join(commands).encode(), check=True)
