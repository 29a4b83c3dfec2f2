"""Compiles grammars in a process of their own, where a pathological one can do no harm.

llguidance limits most of its work, but not all: `"minItems": 1000000000` makes it allocate until
its process aborts. This file is also that process's program, so it imports nothing of ours.
"""

import json
import re
import resource
import subprocess
import sys
from functools import lru_cache
from typing import NamedTuple

from llguidance import LLMatcher

_CPU_SECONDS, _BYTES = 2, 2**29


class Problem(NamedTuple):
    position: int
    cause: str


@lru_cache(maxsize=64)  # an agent sends the same tools with every request
def first_problem(grammars: tuple[str, ...], tenant: str) -> Problem | None:
    """The first grammar that does not compile within the limits, and why.

    `tenant` only keys the cache, so that timing tells nothing of another caller's schemas.
    """
    command = [sys.executable, "-P", __file__]
    done = subprocess.run(command, input=json.dumps(grammars), capture_output=True, text=True)
    errors = [json.loads(line) for line in done.stdout.splitlines()]
    if errors and errors[-1]:
        return Problem(len(errors) - 1, _cause(errors[-1]))
    if done.returncode:  # ended by a limit, or by a panic
        return Problem(min(len(errors), len(grammars) - 1), "it is too complex to compile")
    return None


def _cause(error: str) -> str:
    """Without the place in our grammar, and advice on options that a client cannot set."""
    first, *rest = error.splitlines()
    details = [line.removeprefix("error: ") for line in rest if line.startswith("error: ")]
    return " ".join([re.sub(r"^at \S+: |\. Enable .*", "", first), *details])[:300]


def _compile_each() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS))
    if sys.platform == "linux":  # macOS refuses this limit
        resource.setrlimit(resource.RLIMIT_DATA, (_BYTES, _BYTES))
    for grammar in json.load(sys.stdin):
        try:
            error = LLMatcher.validate_grammar(grammar)
        except UnicodeError:
            error = "it holds a lone surrogate, which is not text"
        print(json.dumps(error), flush=True)
        if error:
            return


if __name__ == "__main__":
    _compile_each()
