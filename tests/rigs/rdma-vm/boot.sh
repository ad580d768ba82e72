#!/bin/busybox sh
# shellcheck shell=dash
# The guest's first process: makes the host's files its root, and hands over to init.sh.
set -e
/bin/busybox --install -s /bin
mkdir -p /dev /host /scratch /new
mount -t devtmpfs dev /dev
for module in /modules/*; do insmod "$module"; done

options=trans=virtio,version=9p2000.L,msize=512000
mount -t 9p -o $options,ro,cache=loose host /host
mount -t tmpfs scratch /scratch
mkdir /scratch/upper /scratch/work
mount -t overlay -o lowerdir=/host,upperdir=/scratch/upper,workdir=/scratch/work root /new

mount -t proc proc /new/proc
mount -t sysfs sys /new/sys
mount --move /dev /new/dev
mkdir -p /new/dev/shm /new/dev/pts
mount -t tmpfs shm /new/dev/shm
mount -t devpts pts /new/dev/pts
mount -t tmpfs run /new/run
mkdir /new/run/job
mount -t 9p -o $options job /new/run/job
cp /bin/busybox /new/run/busybox
exec switch_root /new /bin/bash /run/job/init
