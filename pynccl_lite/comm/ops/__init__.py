"""From a call to a launch.

dispatch    where every data call begins: the modes that are in force, and the fast path
cache       what is remembered of earlier calls, so that the fast path need not check again
plans       the checks of each kind of call, and the steps that it takes; `reductions` for its `op`
calls       the slow path, on which a call is an object that can be queued, captured or compared
launch      the sequence around the backend's call, at which both paths end
order       keeping the calls of different communicators in one order, beside a side stream
groups, prepared, blocking    `group()`, `prepare()`, and the calls that wait for their result
blocks      `send_blocks` and `recv_blocks`
messages    `broadcast_bytes` and the JSON calls
"""
