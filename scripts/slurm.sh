#!/usr/bin/env bash
# A one-node Slurm on loopback, to try hydra/launcher=submitit_slurm. Needs Debian's slurm-wlm and munge.
#
#   eval "$(scripts/slurm.sh start)"    # exports SLURM_CONF
#   scripts/slurm.sh stop
#
# It keeps its key, settings and logs in a folder of its own, and leaves any real Slurm alone.
set -euo pipefail
PATH=$PATH:/usr/sbin
folder=${TMPDIR:-/tmp}/tropbench-slurm-$(id -u)
export SLURM_CONF=$folder/slurm.conf

start() {
    mkdir -m 755 "$folder"
    mkdir "$folder/state" "$folder/spool"
    mungekey --create --keyfile "$folder/munge.key"
    munged --key-file "$folder/munge.key" --socket "$folder/munge.socket" --pid-file "$folder/munged.pid" \
        --log-file "$folder/munged.log" --seed-file "$folder/munge.seed"
    cat >"$SLURM_CONF" <<CONF
ClusterName=tropbench
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=16817
SlurmdPort=16818
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=$(id -un)
SlurmdUser=$(id -un)
AuthInfo=socket=$folder/munge.socket
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd.pid
SlurmctldLogFile=$folder/slurmctld.log
SlurmdLogFile=$folder/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
NodeName=localhost NodeAddr=127.0.0.1 CPUs=$(getconf _NPROCESSORS_ONLN) RealMemory=$(awk '/MemTotal/ {print int($2 / 1024)}' /proc/meminfo)
PartitionName=main Nodes=localhost Default=YES State=UP
CONF
    slurmctld
    slurmd -N localhost
    for _ in $(seq 30); do
        if [ "$(sinfo --noheader --format %t)" = idle ]; then
            printf 'export SLURM_CONF=%q\n' "$SLURM_CONF"
            return
        fi
        sleep 1
    done
    echo "Slurm did not start: see the logs in $folder, then run $0 stop" >&2
    exit 1
}

stop() {
    for daemon in slurmd slurmctld munged; do
        if [ -f "$folder/$daemon.pid" ] && pid=$(cat "$folder/$daemon.pid") && kill "$pid" 2>/dev/null; then
            timeout 20 tail --pid "$pid" --follow /dev/null || true
        fi
    done
    rm -rf "$folder"
}

case ${1:-} in
start | stop) "$1" ;;
*) echo "usage: $0 start|stop" >&2 && exit 2 ;;
esac
