"""Tests with the real classes of vLLM and SGLang, which `make engines` installs without their GPU kernels."""

import os

# The engines read some of these on import. Left to themselves, they look for an outside address and report their use.
os.environ.update(
    VLLM_HOST_IP="127.0.0.1",
    SGLANG_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    NCCL_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    HF_HUB_OFFLINE="1",
)
