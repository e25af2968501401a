# Pid 1 of a one-node Kubernetes cluster, in new namespaces and in the cluster's folder.
set -eu

mount -t tmpfs none /run
mount -t tmpfs none /var/log
mount -t tmpfs none /var/lib
mount --make-rshared /
hostname node

# The node's address is on a cable to itself, and there is no route out.
ip link set lo up
ip link add node type veth peer name nowhere
ip address add "$NODE/24" dev node
ip link set node up
ip link set nowhere up
ip route add "$SERVICES" dev node
# This one belongs to the network namespace.
echo 1 > /proc/sys/net/ipv4/ip_forward

# The kubelet would change the host's settings. It gets files that hold what it wants.
mount --bind -o ro /proc/sys /proc/sys
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp -p /run)
    echo "${setting#*=}" > "$file"
    mount --bind -o ro "$file" "/proc/sys/${setting%=*}"
done

start() { "$@" > "logs/$1" 2>&1 & }

start containerd --config containerd.toml
start dnsmasq --keep-in-foreground --conf-file=/dev/null --no-resolv --no-hosts --user=root \
    --pid-file= --log-facility=- --hostsdir="$PWD/hosts" --local=/#/
start etcd --data-dir /run/etcd --unsafe-no-fsync --heartbeat-interval 1000 --election-timeout 5000
start kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address "$NODE" \
    --tls-cert-file cert.pem --tls-private-key-file key.pem --token-auth-file users.csv \
    --service-account-key-file key.pem --service-account-signing-key-file key.pem \
    --service-account-issuer https://localhost --service-cluster-ip-range "$SERVICES" \
    --allow-privileged --kubelet-preferred-address-types InternalIP
until kubectl get --raw /readyz > logs/readyz 2>&1; do sleep 1; done
start kube-controller-manager --kubeconfig kubeconfig --leader-elect=false --secure-port 0 \
    --horizontal-pod-autoscaler-sync-period 2s --flex-volume-plugin-dir /run/volume-plugins
start kube-scheduler --kubeconfig kubeconfig --leader-elect=false --secure-port 0
start kubelet --kubeconfig kubeconfig --config kubelet.json --root-dir "$PWD/kubelet" \
    --node-ip "$NODE"
# With these, it leaves the host's connection tracking as it is.
start kube-proxy --kubeconfig kubeconfig --conntrack-max-per-core 0 \
    --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0 \
    --iptables-localhost-nodeports=false --oom-score-adj 0
wait
