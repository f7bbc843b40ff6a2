"""How ranks find each other, and the connections that they keep.

`endpoint` says where rank 0 listens. `handshake` runs the rendezvous there, with `server` on rank 0 and `client` on the
others, speaking `protocol`. Each connection then lives on as a `channel`, and each rank's `router` shares its channels
among all the job's communicators. All messages have the same `framing`.
"""
