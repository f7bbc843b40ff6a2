"""Which processes form a job's next communicator, after a failure or when it grows. `member` is where to start reading.

view        the ranks of one communicator, and the rule that keeps two sides from both going on
views       the communicators that one process knows of
member      a rank: it finds the leader, and asks it for the next view
leader      the lowest rank that is left: it hears who goes on, and decides
newcomer    a process that waits to be taken in
pings       which peers answer
protocol    their messages
"""
