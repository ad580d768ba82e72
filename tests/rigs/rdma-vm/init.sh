#!/bin/bash
# Runs in the guest: makes the devices, runs the command, records its status and powers off.
set -e
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr
echo localhost > /proc/sys/kernel/hostname
ulimit -l unlimited

add_device() {
    ip -batch - <<< "link add rdma$1 mtu 9000 type dummy
                     address add $2/24 dev rdma$1
                     link set rdma$1 up"
    rdma link add "rxe$1" type rxe netdev "rdma$1"
}
ip link set lo up
add_device 0 192.0.2.1
add_device 1 198.51.100.1

set +e
# The port can be opened only once, so the command writes to a pipe instead.
mkfifo /run/output
cat /run/output > /dev/vport*p1 &
copier=$!
bash /run/job/command < /dev/null > /run/output 2>&1
echo $? > /run/job/status
# Something left running may hold the pipe open, so it gets two seconds to drain.
sleep 2 &
wait -n $copier $!
/run/busybox poweroff -f
