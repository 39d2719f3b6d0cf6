"""Host identity and process liveness, which can only be checked on the same host."""

import os
import socket
from contextlib import suppress


def get_host_id() -> str:
    """Return an id shared by the processes of one host and PID namespace."""
    pid_namespace: object = ""
    with suppress(OSError):
        pid_namespace = os.stat("/proc/self/ns/pid").st_ino
    return f"{socket.gethostname()}/{pid_namespace}"


def is_process_terminated(host_id: str, pid: int) -> bool:
    if host_id == get_host_id():
        try:
            os.kill(pid, 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
    return False
