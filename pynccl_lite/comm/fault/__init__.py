"""Noticing that a communicator has failed, finding the ranks at fault, and making that known.

`handler` takes a failure through its stages, and is where to start reading. It draws on the rest:

flight_recorder, activity   what this rank has called, and what it is doing now
watchdog                    detects a call that overstays on the GPU
markers, replays            let it see into the replays of plain graphs
exchanges                   detects a wait that overstays in an engine's own code
control_client              this rank's end of its channel to rank 0; detects a dead rank 0
coordinator                 rank 0's end of all channels; detects other dead ranks, and collects the flight recorders
protocol, digests           the messages between those two, and what they say of a flight recorder
answers, collector          how the coordinator waits for the ranks' reports, and keeps them
diagnosis                   how the coordinator finds who is at fault
announce                    the log line, the saved record, and `on_failure`
"""
