"""Process groups for the drop-ins, made without torch.distributed."""

import pickle
import queue
import types


class StatelessGroup:
    """A group with only what the drop-ins need, like vLLM's StatelessProcessGroup, over one of our communicators."""

    def __init__(self, comm):
        self.rank, self.world_size = comm.rank, comm.world_size
        self._comm = comm

    def broadcast_obj(self, obj, src):
        return pickle.loads(bytes.fromhex(self._comm.broadcast_json(pickle.dumps(obj).hex(), src)))


def fake_group(rank=0, world_size=2, answer=None):
    """A group whose other ranks do not exist. A broadcast lists its object in `sent`, and returns `answer` or that."""
    sent = []

    def broadcast_obj(obj, src):
        sent.append(obj)
        return obj if answer is None else answer

    return types.SimpleNamespace(rank=rank, world_size=world_size, sent=sent, broadcast_obj=broadcast_obj)


def thread_groups(size):
    """A group for each rank, where ranks are threads. Each lists in `sent` what its rank has given to broadcasts."""
    inboxes = [queue.SimpleQueue() for _ in range(size)]

    def group_of(rank):
        def broadcast_obj(obj, src):
            sent.append(obj)
            for inbox in inboxes if rank == src else ():
                inbox.put(obj)
            return inboxes[rank].get(timeout=20)

        sent = []
        return types.SimpleNamespace(rank=rank, world_size=size, sent=sent, broadcast_obj=broadcast_obj)

    return [group_of(rank) for rank in range(size)]
