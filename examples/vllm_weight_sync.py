"""A ZeRO-3 trainer sends its weights to a stock vLLM 0.35 server after each step. Give each its own GPUs:

VLLM_SERVER_DEV_MODE=1 vllm serve MODEL --host 127.0.0.1 --weight-transfer-config '{"backend": "nccl"}'
pynccl-lite launch --ranks 2 examples/vllm_weight_sync.py MODEL --packed
"""

import argparse
import base64
import json
import queue
import threading
import urllib.error
import urllib.request

import torch
from transformers import AutoModelForCausalLM

import pynccl_lite as pl

ALIGNMENT = 16  # in vLLM's packed mode, each tensor starts at a multiple of this many bytes
TIMEOUT = 300


class Server:
    """A vLLM server, as the trainer's rank 0 sees it. HTTP says what is coming, and NCCL carries it."""

    def __init__(self, url, device, packed, buffer_bytes):
        self.url = url.rstrip("/")
        self.packed = packed
        self.buffer_bytes = buffer_bytes
        world_size = 1 + self.request("get_world_size", method="GET")["world_size"]
        uid = pl.unique_id()
        info = {
            "nccl_unique_id_b64": base64.b64encode(uid).decode(),
            "rank_offset": 1,
            "world_size": world_size,
            "packed": packed,
            "packed_buffer_size_bytes": buffer_bytes,
        }

        def join():
            self.comm = pl.Communicator(uid, 0, world_size, device=device, timeout=TIMEOUT)

        at_once(join, lambda: self.request("init_weight_transfer_engine", init_info=info))

    def update(self, parameters, version):
        """Replace its weights with these pairs of a name and a whole tensor."""
        self.request("pause?mode=keep")  # requests wait, and the KV cache of the old weights is dropped
        self.request("start_weight_update")
        for batch in batches(parameters, self.buffer_bytes):
            self.send(batch)
        self.request("finish_weight_update", weight_version=str(version))
        self.request("resume")

    def send(self, batch):
        tensors = list(batch.values())
        info = {
            "names": list(batch),
            "dtype_names": [str(x.dtype).removeprefix("torch.") for x in tensors],
            "shapes": [list(x.shape) for x in tensors],
        }
        messages = pack(tensors, self.buffer_bytes) if self.packed else tensors
        self.comm.synchronize()  # they were made on this thread's stream, and another thread sends them

        def broadcast():
            torch.cuda.set_device(tensors[0].get_device())  # a new thread has no current GPU
            for message in messages:
                self.comm.broadcast(message, root=0)
            self.comm.synchronize()

        at_once(broadcast, lambda: self.request("update_weights", update_info=info))

    def request(self, route, method="POST", **body):
        data = json.dumps(body).encode() if body else None
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self.url}/{route}", data, headers, method=method)
        try:
            with urllib.request.urlopen(request, timeout=TIMEOUT) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            hint = " Was it started with VLLM_SERVER_DEV_MODE=1?" if error.code == 404 else ""
            raise RuntimeError(f"vLLM answered /{route} with {error.code}: {error.read().decode()}{hint}") from None

    def __enter__(self):
        return self

    def __exit__(self, kind, error, trace):
        self.comm.abort()  # as vLLM ends its side. Nothing is lost, since it has confirmed each batch.
        if error is None:
            self.request("shutdown_weight_transfer_engine")


def at_once(*functions):
    """Call functions that wait for each other. The first error is raised at once, since the others may never return."""
    errors = queue.SimpleQueue()

    def call(function):
        try:
            function()
            errors.put(None)
        except Exception as error:
            errors.put(error)

    for function in functions:
        threading.Thread(target=call, args=[function], daemon=True).start()
    for _ in functions:
        if error := errors.get():
            raise error


def batches(parameters, buffer_bytes):
    """Yield dicts of as many tensors as fit one buffer. A larger tensor comes alone."""
    batch, size = {}, 0
    for name, x in parameters:
        if batch and size + x.nbytes > buffer_bytes:
            yield batch
            batch, size = {}, 0
        batch[name] = x
        size += x.nbytes + -x.nbytes % ALIGNMENT
    if batch:
        yield batch


def pack(tensors, buffer_bytes):
    """Make the messages that vLLM expects for one batch: its bytes, with padding between tensors and none after."""
    parts, size = [], 0
    for x in filter(torch.numel, tensors):
        padding = x.new_zeros(-size % ALIGNMENT, dtype=torch.uint8)
        parts += [padding, x.view(-1).view(torch.uint8)]
        size += padding.nbytes + x.nbytes
    return torch.cat(parts).split(buffer_bytes) if parts else []


def train_step(model, optimizer, device):
    """Random tokens stand for your rollouts, and predicting them for your loss."""
    tokens = torch.randint(model.get_input_embeddings().num_embeddings, (2, 32), device=device)
    model(tokens, labels=tokens, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def train(comm, args, server):
    model = AutoModelForCausalLM.from_pretrained(args.model).train()  # maps the files, and reads none of them yet
    pl.shard(model, comm, stage=3, param_dtype=torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    for step in range(1, args.steps + 1):
        train_step(model, optimizer, comm.device)
        parameters = pl.full_parameters(model, dtype=torch.bfloat16)
        if server:
            server.update(parameters, version=step)
            print(f"vLLM serves the weights of step {step}", flush=True)
        else:
            for _ in parameters:  # every rank takes part in the gathers
                pass


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="the Hugging Face name or folder that the server has loaded")
    parser.add_argument("--server", default="http://127.0.0.1:8000")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--packed", action="store_true", help="one broadcast a buffer, and not one a tensor")
    parser.add_argument("--buffer-bytes", type=int, default=2**28, help="how much to gather before sending it")
    args = parser.parse_args()
    if args.buffer_bytes <= 0 or args.buffer_bytes % ALIGNMENT:
        parser.error(f"--buffer-bytes is {args.buffer_bytes}, expected a positive multiple of {ALIGNMENT}")

    with pl.init() as comm:
        if comm.rank == 0:
            with Server(args.server, comm.device, args.packed, args.buffer_bytes) as server:
                train(comm, args, server)
        else:
            train(comm, args, None)


if __name__ == "__main__":
    main()
