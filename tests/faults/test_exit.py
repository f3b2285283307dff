"""glibc's `pthread_detach` can crash while its thread ends. That is too rare to wait for, so this watches the calls."""

import subprocess
import sys

import pytest

from bed.cache import program
from bed.jobs.sink import Sink
from bed.stream.debezium import Table

WATCHER = r"""
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>

int pthread_detach(pthread_t thread) {
    char name[16] = "an ended thread";
    pthread_getname_np(thread, name, sizeof name);
    fprintf(stderr, "detaches %s\n", name);
    return 0;
}
"""


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="the fault is glibc's")
def test_a_run_detaches_no_thread_after_its_work(frazil, tmp_path):
    library = tmp_path / "watcher.so"
    command = [program("cc", "gcc"), "-shared", "-fPIC", "-x", "c", "-", "-o", library]
    subprocess.run(command, input=WATCHER, text=True, check=True)
    frazil.env["LD_PRELOAD"] = str(library)
    during, after = Sink(frazil).feed(Table().insert(id=1, v="a")).split("it has caught up")
    # Threads that live on are detached as they start, which shows that the watcher works.
    assert "detaches" in during
    assert "detaches" not in after
