"""The environment variables that vLLM is given, unless the user has set them."""

import os
from collections.abc import Mapping

ALWAYS = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",  # commands print their results on stdout
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # this process has threads, which a fork breaks
    # vLLM would choose it without checking for nvcc and ninja, which compile it at first use.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}

# Otherwise the workers listen on a public address.
ON_ONE_NODE = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}

ON_CPU = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # saves a process
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


def set_defaults(variables: Mapping[str, str]) -> None:
    for name, value in variables.items():
        os.environ.setdefault(name, value)
