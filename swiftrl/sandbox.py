"""Running model-written Python inside bubblewrap: no network, none of the user's files, and limited resources."""

import os
import shutil
import subprocess
import sys
import threading
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryFile

from swiftrl.errors import UserError, require

MIB = 2**20
MAX_PROCESSES = 32  # threads count too
MAX_FILE_BYTES = 8 * MIB  # for the output, and for each file
WORK_BYTES = 64 * MIB  # of the working folder, which is in memory
MAX_OPEN_FILES = 64
NOBODY = 65534
SYSTEM = "/bin /lib /lib64 /usr/bin /usr/lib /usr/lib64 /usr/local/lib /etc/ld.so.cache"


@dataclass(frozen=True)
class Result:
    output: str
    errors: str
    code: int | None  # None if it ran out of time


@dataclass(frozen=True)
class Sandbox:
    seconds: float
    memory_mib: int  # of each process

    def check(self) -> None:
        """Raise unless this machine can confine a program."""
        require(
            shutil.which("bwrap"),
            "model-written code runs only inside bubblewrap, which is not installed. "
            "Install the system's package, as with `apt install bubblewrap`.",
        )
        result = Sandbox(60, self.memory_mib).run("print(6 * 7)")
        if result.output != "42\n":
            raise UserError(
                "bubblewrap cannot confine a program here, and model-written code is never run without it. It needs "
                "version 0.8, and user namespaces, which many containers and Ubuntu 24.04 turn off. Ask the machine's "
                f"administrator for them.\n  {result.errors.strip()[-300:]}"
            )

    def run(self, code: str, stdin: str = "") -> Result:
        with _free_cores(), TemporaryFile() as program, TemporaryFile() as output, TemporaryFile() as errors:
            program.write(code.encode(errors="replace"))
            program.seek(0)
            try:
                exit_code: int | None = subprocess.run(
                    self._command(program.fileno()), input=stdin.encode(errors="replace"), stdout=output,
                    stderr=errors, pass_fds=[program.fileno()], timeout=self.seconds, start_new_session=True,
                    env={"PATH": os.environ["PATH"]},
                ).returncode  # fmt: skip
            except subprocess.TimeoutExpired:  # bubblewrap is killed, and all its processes end with it
                exit_code = None
            texts = [os.pread(file.fileno(), MAX_FILE_BYTES, 0).decode(errors="replace") for file in (output, errors)]
        return Result(texts[0], texts[1], exit_code)

    def _command(self, program: int) -> list[str]:
        bwrap = str(shutil.which("bwrap"))
        # `--dir` makes the parents readable for every user, which the mount alone would not.
        mounts = [
            word for path in _visible_paths() for word in ("--dir", os.path.dirname(path), "--ro-bind-try", path, path)
        ]
        confined = f"""--unshare-all --unshare-user --disable-userns --die-with-parent --new-session --cap-drop ALL
            --clearenv --setenv PATH /usr/bin:/bin --setenv HOME /tmp --setenv OMP_NUM_THREADS 1
            --dev /dev --remount-ro /dev --size {WORK_BYTES} --tmpfs /tmp --chdir /tmp --file {program} /tmp/main.py"""
        limits = f"""prlimit --as={self.memory_mib * MIB} --nproc={MAX_PROCESSES} --fsize={MAX_FILE_BYTES}
            --nofile={MAX_OPEN_FILES} --core=0"""
        command = [bwrap, *confined.split(), *mounts, "--remount-ro", "/", *limits.split()]
        command += [sys.executable, "-I", "-u", "-X", "utf8", "main.py"]
        if os.getuid():
            return command
        # The limit on processes does not bind root, so root becomes nobody first. The outer sandbox shows that user
        # the interpreter, which may lie in root's home.
        outer = "--unshare-pid --die-with-parent --dev /dev --proc /proc --perms 1777 --tmpfs /tmp"
        nobody = f"setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups"
        return [bwrap, *outer.split(), *mounts, "--ro-bind", bwrap, "/bwrap", *nobody.split(), "/bwrap", *command[1:]]


@cache
def _free_cores() -> threading.Semaphore:
    """This rank's share. More programs than cores would run out of time by waiting for each other."""
    from joblib import cpu_count  # which knows a container's quota

    return threading.Semaphore(max(1, cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


def _visible_paths() -> list[str]:
    """The system's programs and libraries, and this Python with its packages."""
    own = [Path(prefix, part) for prefix in (sys.base_prefix, sys.prefix) for part in ("bin", "lib", "pyvenv.cfg")]
    return list(dict.fromkeys([*SYSTEM.split(), *map(str, own)]))
