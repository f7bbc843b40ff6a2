"""A tensor-parallel server that outlives the death of any rank. On GPUs it decodes by replaying a graph.

pynccl-lite launch --ranks 2 --respawn 3 examples/serve.py MODEL     a Hugging Face name or folder
curl -d '[1, 2, 3]' 127.0.0.1:8000                                   token ids in, the next 8 out
kill -9 PID                                                          any rank's, and then ask again
"""

import argparse
import copy
import http.server
import json
import os
import queue
import socketserver
import threading
from concurrent.futures import Future
from contextlib import suppress

import torch
from decode import MAX_LENGTH, NEW_TOKENS, Decoder, load, plain_forward

import pynccl_lite as pl


class Requests:
    """Rank 0's HTTP server. A request stays the current one until it is answered, through any number of recoveries."""

    def __init__(self, port, vocabulary):
        waiting = self.waiting = queue.Queue()
        self.current = None

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                prompt = None
                with suppress(ValueError):
                    prompt = json.loads(self.rfile.read(min(int(self.headers.get("Content-Length", 0)), 4096)))
                fits = isinstance(prompt, list) and 0 < len(prompt) <= MAX_LENGTH - NEW_TOKENS
                if not (fits and all(type(token) is int and 0 <= token < vocabulary for token in prompt)):
                    self.send_error(400, f"expected a list of 1 to {MAX_LENGTH - NEW_TOKENS} token ids")
                    return
                waiting.put((prompt, answer := Future()))
                tokens = answer.result()
                self.send_response(200)
                self.end_headers()
                self.wfile.write(json.dumps(tokens).encode() + b"\n")

        server = socketserver.ThreadingTCPServer(("127.0.0.1", port), Handler, bind_and_activate=False)
        server.allow_reuse_address = server.daemon_threads = True  # a new rank 0 takes the dead one's port
        server.server_bind()
        server.server_activate()
        threading.Thread(target=server.serve_forever, daemon=True).start()

    def next_prompt(self):
        """None if none comes within a second."""
        with suppress(queue.Empty):
            self.current = self.current or self.waiting.get(timeout=1)
        return self.current[0] if self.current else None

    def answer(self, tokens):
        self.current[1].set_result(tokens)
        self.current = None


@torch.no_grad()
def serve(comm, whole_model, requests, patience):
    """Until the communicator fails. A split model and its graph belong to one communicator, so they are made here."""
    model = copy.deepcopy(whole_model).to(comm.device)
    pl.tensor_parallel(model, comm)
    decoder = Decoder(plain_forward, model, comm, batch=1)
    comm.barrier()
    print(f"process {os.getpid()} serves as rank {comm.rank} in generation {comm.generation}")
    while True:
        # With a timeout, the other ranks sleep here. None is a heartbeat, by which a frozen rank is noticed while idle.
        prompt = comm.broadcast_json(requests.next_prompt() if requests else None, timeout=patience)
        if prompt is None:
            comm.barrier(timeout=patience)  # a broadcast alone tells its root nothing of the others
            continue
        tokens = decoder.generate(torch.tensor([prompt], device=comm.device))
        comm.synchronize()  # raises if a rank has failed, and the tokens are garbage
        if requests:
            requests.answer(tokens[0].tolist())


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--patience", type=float, default=60, help="seconds until an idle rank counts as frozen")
    arguments = parser.parse_args()
    whole_model = load(arguments.model)  # first, so that a newcomer does not keep the others waiting afterwards
    comm = pl.init()  # in a rank that was started again, this waits for the others' recover()
    requests = Requests(arguments.port, whole_model.config.vocab_size) if comm.rank == 0 else None
    while True:
        try:
            if comm.failure:
                comm = comm.recover(replace=True)
            serve(comm, whole_model, requests, arguments.patience)
        except (pl.PeerLostError, pl.CollectiveTimeoutError) as error:
            print(f"lost ranks {error.ranks}; one that is only frozen is started again once you kill it")


if __name__ == "__main__":
    main()
