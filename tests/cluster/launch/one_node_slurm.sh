#!/usr/bin/env bash
# Usage: one_node_slurm.sh FOLDER COMMAND...
# Runs the command beside a SLURM cluster of its own. It needs root, slurm-wlm, munge and iproute2.
# In namespaces of its own there is no network but loopback, and no process outlives the command.
set -euo pipefail
if [ $$ != 1 ]; then
    exec unshare --net --uts --pid --fork --kill-child --mount-proc bash "$0" "$@"
fi
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # with 127.0.0.1 alone, getaddrinfo takes it that there is no IPv4
hostname localhost
folder=$1
shift
mkdir -p "$folder"/{state,spool}
head -c 64 /dev/urandom >"$folder/munge.key"
chmod 600 "$folder/munge.key"
export SLURM_CONF=$folder/slurm.conf
cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$folder/munge.socket,cred_expire=5
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4
PartitionName=all Nodes=ALL Default=YES State=UP
END
munged --force --foreground --socket "$folder/munge.socket" --key-file "$folder/munge.key" \
    --pid-file "$folder/munge.pid" --seed-file "$folder/munge.seed" 2>"$folder/munge.log" &
until [ -S "$folder/munge.socket" ]; do sleep 0.1; done
slurmctld -D >"$folder/slurmctld.log" 2>&1 &
slurmd -D >"$folder/slurmd.log" 2>&1 &
for _ in $(seq 100); do
    if [ "$(sinfo --noheader --format %t 2>/dev/null)" = idle ]; then
        "$@"
        exit
    fi
    sleep 0.2
done
tail "$folder"/*.log >&2
exit 1
