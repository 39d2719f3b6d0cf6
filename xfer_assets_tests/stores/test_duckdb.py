import subprocess
import sys

SIGINT_SCRIPT = """
import os, signal, threading
from xfer_assets.stores.sql import Warehouse
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    with Warehouse().open_session() as session:
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        session.execute("SELECT COUNT(*) FROM range(1000000000000) WHERE range % 7 = 1")
except KeyboardInterrupt:
    print("interrupted")
"""


def test_sigint_cancels_a_running_query():
    output = subprocess.check_output([sys.executable, "-c", SIGINT_SCRIPT], text=True, timeout=20)
    assert output == "interrupted\n"
