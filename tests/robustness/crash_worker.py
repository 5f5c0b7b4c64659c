"""Runs commands in forked processes, and kills each with SIGKILL at a seeded random point.

That point is one of the command's file operations, or up to 3 ms after it, where corruption is
possible. After each kill, the output must be the old one or the complete new one.
"""

import json
import os
import random
import shutil
import signal
import sys
import threading
import time
from pathlib import Path
from uuid import UUID

import khop
from khop.cli import run
from khop.tables.store import writing
from khop.training import checkpoints

TABLES = ["--edges", "edges.csv", "--nodes", "nodes.csv", "--quiet", "--force"]
FIT = ["fit", "nodes", *TABLES, "--label", "label", "--model", "gcn", "--epochs", "3"]
FILE_AUDIT_EVENTS = {"open", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "ctypes.dlsym"}
JOBS = {
    "run": lambda is_old: run([*FIT, "--seed", str(int(is_old)), "--out", "run"]),
    "saved": lambda is_old: khop.load(f"model{is_old:d}").save("saved", force=True),
    "store": lambda is_old: run(
        ["prepare", *TABLES, "--label", "label", *["--directed"] * is_old, "--out", "store"]
    ),
    "out.csv": lambda is_old: run(["predict", f"model{is_old:d}", *TABLES, "--out", "out.csv"]),
}


def read_tree(path):
    files = filter(Path.is_file, [path, *path.rglob("*")])
    return {file: _read_without_timestamps(file) for file in files}


def _read_without_timestamps(file):
    """A store's manifests contain modification times, so only their keys are compared."""
    is_manifest = file.name in ("store.json", "arrays.json")
    return [*json.loads(file.read_bytes())] if is_manifest else file.read_bytes()


def run_in_fork(job, is_old=False, kill_at=None, delay=0.0):
    """Return the job's number of file operations, or None if it was killed.

    The child is killed `delay` seconds after its file operation number `kill_at`.
    """
    reader, writer = os.pipe()
    if child_pid := os.fork():
        os.close(writer)
        status = os.waitpid(child_pid, 0)[1]
        assert status in (0, signal.SIGKILL)
        with os.fdopen(reader, "rb") as pipe:
            return None if status else len(pipe.read())

    def kill_self():
        time.sleep(delay)
        os.kill(os.getpid(), signal.SIGKILL)

    def count_file_operation(event, arguments):
        nonlocal operation_count
        is_read = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if event in FILE_AUDIT_EVENTS and not is_read:
            os.write(writer, b".")
            if (operation_count := operation_count + 1) == kill_at:
                threading.Thread(target=kill_self).start() if delay else kill_self()

    operation_count = 0
    sys.addaudithook(count_file_operation)
    status = job(is_old) or 0
    time.sleep(2 * delay)
    os._exit(status)


def main(kill_count):
    _ = khop.NodePredictor, khop.prepare, khop.load  # Import before forking.
    writing.uuid4 = lambda: UUID(int=0)  # A rewritten store then has the same identity.
    checkpoints.MIN_SAVE_INTERVAL_SECONDS = 0
    for seed in "01":
        run_in_fork(lambda _, seed=seed: run([*FIT, "--seed", seed, "--out", f"model{seed}"]))
    rng = random.Random(0)
    for job_index, (name, job) in enumerate(JOBS.items()):
        output, backup = Path(name), Path(f"{name}.old")
        run_in_fork(job, is_old=True)
        old, copy = read_tree(output), shutil.copytree if output.is_dir() else shutil.copy
        copy(output, backup)
        operation_count, new = run_in_fork(job), read_tree(output)
        assert old and old != new
        for kill_index in range(job_index, kill_count, len(JOBS)):
            shutil.rmtree(output) if output.is_dir() else output.unlink(missing_ok=True)
            if has_old_output := kill_index // len(JOBS) % 4 > 0:
                copy(backup, output)
            kill_at = operation_count - int(operation_count * rng.random() ** 2)  # Mostly late.
            delay = rng.choice([0, 0.003 * rng.random()])
            while run_in_fork(job, kill_at=kill_at, delay=delay) is not None:
                kill_at = max(1, kill_at - 3)  # A resumed job has fewer file operations.
            actual = read_tree(output)
            assert actual in (old if has_old_output else {}, new), (name, kill_at, delay, [*actual])
            print(name, "new" if actual == new else "old")
        run_in_fork(job)
        assert read_tree(output) == new
    assert not [*Path().glob("**/.khop-*"), *Path().glob("*.checkpoint/*.safetensors")]


if __name__ == "__main__":
    main(int(sys.argv[1]))
