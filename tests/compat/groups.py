import pickle
import types


class Stateless:
    """The least that a group can be."""

    def __init__(self, comm):
        self.rank, self.world_size, self._comm = comm.rank, comm.world_size, comm

    def broadcast_obj(self, obj, src):
        return pickle.loads(bytes.fromhex(self._comm.broadcast_json(pickle.dumps(obj).hex(), src)))


def lonely(rank=0, world_size=2, answer=None):
    """A group whose other ranks do not exist. `sent` is what it was given."""
    group = types.SimpleNamespace(rank=rank, world_size=world_size, sent=[])
    group.broadcast_obj = lambda obj, src: group.sent.append(obj) or answer or obj
    return group
