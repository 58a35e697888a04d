"""Measures the drive's baseline with fio, which writes a file, syncs it and reads it back."""

import contextlib
import json
import os
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import tiffin
from tiffin.bench.compare.processes import scratch
from tiffin.bench.compare.systems import HUGE_PAGES
from tiffin.bench.figures import require


@dataclass
class Fio:
    folder: Path
    jobs: int

    def prepare(self, size: int, value_bytes: int, paged: bool) -> None:
        self._share, self._block_bytes = size // self.jobs, value_bytes

    def put_and_get(self, round_number: int) -> tuple[float, float]:
        command = (
            f"fio --filename=fio --bs={self._block_bytes} --direct=1 --ioengine=libaio "
            f"--iodepth=32 --numjobs={self.jobs} --size={self._share} "
            f"--offset_increment={self._share} --randseed={round_number} --end_fsync=1 "
            "--group_reporting --output-format=json "
            "--name=write --rw=write --name=read --rw=read --stonewall"
        )
        done = subprocess.run(
            command.split(),
            cwd=self.folder,
            env={**os.environ, **HUGE_PAGES},
            capture_output=True,
            text=True,
            check=False,
        )
        require(done.returncode == 0, f"fio did not run: {done.stderr.strip()}")
        write, read = json.loads(done.stdout)["jobs"]
        return write["write"]["bw_bytes"] / 1e9, read["read"]["bw_bytes"] / 1e9


@contextlib.contextmanager
def fio(disk: Path, jobs: int) -> Iterator[Fio]:
    if shutil.which("fio") is None:
        raise tiffin.Unavailable("fio is not installed; run `sudo apt-get install fio`")
    with scratch(disk) as folder:
        yield Fio(folder, jobs)
