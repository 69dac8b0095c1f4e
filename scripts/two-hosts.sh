#!/usr/bin/env bash
# Trains on two "hosts", network namespaces joined by a veth pair, with Open MPI limited to TCP,
# and compares the files with those of one process. Takes the command to test. Needs root.
set -euo pipefail
moiety=$(realpath "$1")
root=$(realpath "$(dirname "$0")/..")
if ((EUID != 0)); then
    echo "Making network namespaces needs root: sudo make test-network" >&2
    exit 2
fi

net=192.0.2
space=moiety-$$
work=$(mktemp -d)
trap 'ip netns delete "$space-1"; ip netns delete "$space-2"; rm -rf "$work"' EXIT
cd "$work"

ip netns add "$space-1"
ip netns add "$space-2"
ip link add wire netns "$space-1" type veth peer name wire netns "$space-2"
for host in 1 2; do
    ip -n "$space-$host" address add "$net.$host/24" dev wire
    ip -n "$space-$host" link set wire up
    ip -n "$space-$host" link set lo up
done

# Stands in for ssh: runs a command on the host with that address, under a name of its own.
cat >enter <<END
#!/bin/sh
host=\${1##*.}
shift
exec ip netns exec $space-\$host unshare --uts sh -c "hostname host\$host; \$*"
END
chmod +x enter

run=("$root/examples/demo.yaml" "data.train=$root/docs/*.md" train.steps=5 train.micro_batch=2)
"$moiety" train "${run[@]}" output.dir=alone

export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
timeout 300 ip netns exec "$space-1" mpiexec.openmpi --host "$net.1:2,$net.2:2" --bind-to none \
    --map-by node --mca plm_rsh_agent "$work/enter" --mca pml ob1 --mca btl self,tcp \
    --mca btl_tcp_if_include wire --mca oob_tcp_if_include wire \
    -n 4 "$moiety" train "${run[@]}" parallel.ep=2 parallel.pp=2 output.dir=across

diff --recursive alone/latest/ across/latest/
carried=$(ip netns exec "$space-2" cat /sys/class/net/wire/statistics/rx_bytes)
if ((carried < $(stat --format=%s across/latest/model.safetensors))); then
    echo "Only $carried bytes crossed the link, so the ranks did not use it." >&2
    exit 1
fi
echo "Four ranks on two hosts wrote one process's files; $carried bytes reached the second over TCP."
