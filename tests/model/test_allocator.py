import platform
import subprocess
import sys

import pytest

from tests.running import environment

# The pages that the kernel has to supply when blocks are freed, and then asked for again.
PROGRAM = """
from resource import RUSAGE_SELF, getrusage
from swiftrl.model.allocator import keep_freed_memory
keep_freed_memory()
for _ in range(3):
    before = getrusage(RUSAGE_SELF).ru_minflt
    len([b"x" * size for size in [2**20] * 40])
print(getrusage(RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the settings are glibc's")
def test_freed_memory_is_used_again_unless_the_user_has_set_the_allocator():
    def faults(**variables):
        others = {name: value for name, value in environment().items() if not name.startswith(("MALLOC_", "GLIBC_"))}
        return int(subprocess.check_output([sys.executable, "-c", PROGRAM], env=others | variables))

    assert 10 * faults() < faults(MALLOC_MMAP_THRESHOLD_="65536")
