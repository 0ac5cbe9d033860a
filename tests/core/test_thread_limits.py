import sys

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import kernport as kp
from tests.helpers import python, run

LIMITED = """
import threading, numpy as np
x = np.ones((512, 512), "f")
with threadpoolctl.threadpool_limits(1):
    kernport.softmax(x)
    print(threading.active_count())
kernport.softmax(x)
print(threading.active_count())
"""


@pytest.mark.parametrize("imports", ["kernport, threadpoolctl", "threadpoolctl, kernport"])
def test_a_limit_round_the_very_first_call_starts_no_worker(imports):
    done = run(sys.executable, "-c", f"import {imports}" + LIMITED, KERNPORT_THREADS=3)
    assert done.stdout == "1\n3\n"


def test_threadpoolctl_sees_one_pool_and_limits_it_by_name(restore_threads):
    kp.set_threads(5)
    assert [x["num_threads"] for x in threadpool_info() if x["user_api"] == "kernport"] == [5]
    with threadpool_limits(2, "kernport"):
        assert kp.get_threads() == 2
    with threadpool_limits(1, "blas"):
        assert kp.get_threads() == 5


def test_kernport_does_not_import_threadpoolctl_nor_hide_that_it_is_missing():
    code = """
        import importlib.util, sys
        print("threadpoolctl" in sys.modules)
        sys.path.clear()
        print(importlib.util.find_spec("threadpoolctl"))
    """
    assert python(code).stdout == "False\nNone\n"
