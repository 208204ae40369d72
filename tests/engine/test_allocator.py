import platform

import numpy as np
import pytest

from big_trcm.engine.passes import Engine


def page_faults_of_temporaries():
    import resource

    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    for _ in range(50):
        np.ones(2**17)
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's")
def test_a_task_on_a_worker_reuses_its_temporaries(cluster):
    faults = Engine().map(page_faults_of_temporaries, [()] * 2, label="testing", peak_bytes=1)
    pages_of_one = 2**17 * 8 // 4096
    assert max(faults) < 5 * pages_of_one
