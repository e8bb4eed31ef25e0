import subprocess
import sys

import pytest

from gcomp.jit.capture import run_in_thread

SERVER = """
import threading
from gcomp.jit.capture import run_in_thread

def serve():
    threading.main_thread().join()
    print(run_in_thread(lambda: 7))

threading.Thread(target=serve).start()
"""


@pytest.mark.skipif(sys.version_info < (3, 12, 3), reason="Python refuses all new threads then")
def test_setup_runs_after_the_main_thread_has_returned():
    assert subprocess.check_output([sys.executable, "-c", SERVER], text=True).strip() == "7"


def test_an_exception_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        run_in_thread(lambda: 1 / 0)
