"""Three Redis nodes and three Sentinels, run by services/redis.sh with nothing in front of them."""

import contextlib
import os
import shutil
import signal
import subprocess

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from mcp_replicas.deploy.ports import free_port
from mcp_replicas.deploy.programs import find
from mcp_replicas.deploy.runtime import REDIS_NODES, SENTINELS
from tests.support.docs import ROOT
from tests.support.processes import Process, eventually

SCRIPT = ROOT / "services/redis.sh"
EVERYTHING = (*REDIS_NODES, *SENTINELS)


class RedisNodes:
    """While a test waits with `until`, a process that exits by itself is started again, as a runtime would."""

    def __init__(self, folder):
        self.folder = folder
        self.file_size_limits = {}
        self.path = f"{find('redis-server').parent}:{os.environ['PATH']}"
        self.running = {}
        ports = set()
        while len(ports) < len(EVERYTHING):
            ports.add(free_port())
        self.ports = dict(zip(EVERYTHING, ports, strict=True))
        subprocess.run(["sh", SCRIPT, "secrets"], cwd=folder, check=True)
        self.password = (folder / "redis-password").read_text()

    def environment(self, name, ha=True):
        return {
            "PATH": self.path,
            "SECRETS": str(self.folder),
            "HA": "1" if ha else "",
            "HOST": "127.0.0.1",
            "BIND": "127.0.0.1",
            "PORT": str(self.ports[name]),
            "NUMBER": name.partition("-")[2],
            "PRIMARY": f"127.0.0.1 {self.ports['redis']}",
            "NODES": " ".join(f"127.0.0.1:{self.ports[node]}" for node in REDIS_NODES),
            "SENTINELS": " ".join(f"127.0.0.1:{self.ports[sentinel]}" for sentinel in SENTINELS),
        }

    def start(self, *names, ha=True):
        for name in names:
            (self.folder / name).mkdir(exist_ok=True)
            command = ["sh", SCRIPT, "sentinel" if name in SENTINELS else "server"]
            if limit := self.file_size_limits.get(name):
                command = ["sh", "-c", f'ulimit -f {limit // 512} && exec "$@"', "sh", *command]
            log, env = self.folder / f"{name}.log", self.environment(name, ha)
            self.running[name] = Process(command, log, env, cwd=self.folder / name)
            self.running[name].start()

    def kill(self, *names):
        processes = [self.running.pop(name) for name in names]
        for process in processes:
            process.signal_all(signal.SIGKILL)  # all at once, before any is waited for
        for process in processes:
            process.popen.wait()

    def until(self, condition, seconds=90):
        def check():
            self.start(*(name for name, process in self.running.items() if process.popen.poll() is not None))
            with contextlib.suppress(redis.RedisError):
                return condition()

        return eventually(check, seconds)

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def client(self, name):
        options = {"socket_timeout": 3, "retry": Retry(NoBackoff(), 0), "decode_responses": True, "protocol": 2}
        return redis.Redis("127.0.0.1", self.ports[name], password=self.password, **options)

    def named_by(self, sentinel):
        _, port = self.client(sentinel).execute_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", "redis")
        return next(name for name in REDIS_NODES if self.ports[name] == int(port))

    def primary(self, replicas=2):
        """Waits until the Sentinels agree on a primary with that many replicas, and could fail it over."""

        def settled():
            sentinels = [name for name in SENTINELS if name in self.running]
            primary, *others = {self.named_by(sentinel) for sentinel in sentinels}
            for sentinel in map(self.client, sentinels):
                view = sentinel.sentinel_master("redis")
                followers = [
                    follower
                    for follower in sentinel.sentinel_slaves("redis")
                    if (follower["flags"], follower["master-link-status"]) == ("slave", "ok")
                ]
                if (view["flags"], view["num-other-sentinels"], len(followers)) != ("master", 2, replicas):
                    return None
            online = str(self.client(primary).info("replication")).count("'online'")
            return primary if online == replicas and not others else None

        return self.until(settled)

    def count(self, primary, times=1):
        """Adds to a counter as a replica of the MCP server does, and returns the last acknowledged value."""
        client = self.client(primary)
        for _ in range(times):
            batch = client.pipeline(transaction=False).incr("count")
            batch.xadd("mcpr:last-write", {"": ""}, maxlen=1, approximate=False)
            count, _, acks = batch.wait(1, 2500).execute()
            assert acks >= 1
        return count


def empty(folder):
    for path in folder.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def remove_aof(folder):
    shutil.rmtree(folder / "appendonlydir")


def halve_aof(folder):
    file = max(folder.glob("appendonlydir/*.incr.aof"), key=lambda path: path.stat().st_size)
    os.truncate(file, file.stat().st_size // 2)
