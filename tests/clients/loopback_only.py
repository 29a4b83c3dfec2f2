"""Runs before each recipe, and ends the process if it reaches for another machine."""

import os
import sys


def refuse_other_hosts(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in ("127.0.0.1", b"127.0.0.1"):
        print(f"Refused to reach {host}", file=sys.stderr, flush=True)
        os._exit(1)  # a client would catch an exception, and carry on


sys.addaudithook(refuse_other_hosts)
