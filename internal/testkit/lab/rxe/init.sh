#!/bin/busybox sh
# shellcheck shell=dash
# A guest's first process. Its root becomes the machine's own, read-only under
# a layer in memory, and the runner's start script takes over from there.
set -e
/bin/busybox --install -s /bin

while read -r module; do
	insmod "/lib/modules/$(uname -r)/$module"
done </early

share=trans=virtio,version=9p2000.L,ro,cache=loose,msize=512000
mount -t 9p -o $share host /host
mount -t tmpfs -o mode=755 scratch /scratch
mkdir /scratch/upper /scratch/work
mount -t overlay -o lowerdir=/host,upperdir=/scratch/upper,workdir=/scratch/work root /new

mount -t proc proc /new/proc
mount -t sysfs sysfs /new/sys
mount -t devtmpfs dev /new/dev
mkdir -p /new/dev/shm /new/rdmalab/files /new/lib/modules
mount -t tmpfs shm /new/dev/shm
mount -t 9p -o $share files /new/rdmalab/files
mount -t tmpfs -o mode=755 modules /new/lib/modules
cp -a /lib/modules/* /new/lib/modules
ln -s /proc/self/fd /new/dev/fd
ln -s fd/0 /new/dev/stdin
ln -s fd/1 /new/dev/stdout
ln -s fd/2 /new/dev/stderr

exec switch_root /new /bin/bash /rdmalab/files/start
