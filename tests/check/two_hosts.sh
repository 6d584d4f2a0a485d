#!/bin/sh
# two_hosts.sh TORCHRUN [WORD...]: runs train.py here and on a second host, where the words come before torchrun.
# Start it in a network namespace: the link that it makes is the only one.
set -eu
torchrun="$1 --nnodes 2 --nproc-per-node 1 --master-addr 10.0.0.1 --master-port 29500"
shift
unshare --net --uts sh -c '
    hostname second
    until ip address add 10.0.0.2/24 dev second 2>/dev/null; do sleep 0.1; done
    ip link set lo up && ip link set second up && GLOO_SOCKET_IFNAME=second exec "$@"
' sh "$@" $torchrun --node-rank 1 train.py &
while [ "$(readlink /proc/$!/ns/net)" = "$(readlink /proc/$$/ns/net)" ]; do sleep 0.1; done
ip link add first type veth peer name second netns $!
ip address add 10.0.0.1/24 dev first
ip link set first up
GLOO_SOCKET_IFNAME=first $torchrun --node-rank 0 train.py
