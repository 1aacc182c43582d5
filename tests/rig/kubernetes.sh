# shellcheck shell=bash
# Starts the cluster of kubernetes.py, which sources this in new namespaces, in the rig's folder.

fail() {
  echo "$*"
  exit 1
}

await() {
  until "$@" &>await.log; do
    [ $SECONDS -lt 120 ] || fail "$* never held: $(tail await.log logs/*)"
    sleep 0.2
  done
}

# Even the mounts below would change the machine, if these were its own namespaces.
for namespace in $OUTER_NAMESPACES; do
  [ "$(readlink "/proc/self/ns/${namespace%%:*}")" != "$namespace" ] || fail "still in $namespace"
done
! grep ' shared:' /proc/self/mountinfo || fail "mounts would reach the machine"
for folder in /run /var/lib /var/log; do mount -t tmpfs rig $folder; done

# The kubelet sets sysctls of the whole machine, and exits if it cannot. It is shown files that
# hold its values already. Only those of the network belong to a namespace.
for folder in /proc/sys/*; do
  [ "$folder" = /proc/sys/net ] || mount --bind -o ro "$folder" "$folder"
done
for file in sysctls/*; do
  name=${file#*/}
  mount --bind "$file" "/proc/sys/${name//./\/}"
done
umount --recursive /sys/fs/cgroup
mount -t sysfs -o ro sysfs /sys
mount --bind -o ro system /sys/devices/system # where the kubelet counts CPUs
mount -t tmpfs tmpfs /sys/fs/cgroup
while read -r hierarchy _; do
  mount --mkdir -t cgroup -o "${hierarchy/#name=/none,name=}" cgroup "/sys/fs/cgroup/${hierarchy#name=}"
done <<<"$CGROUPS"
hostname node1
ip link set lo up
ip address add "$NODE_ADDRESS/32" dev lo

# Nothing starts unless the guards are seen to hold.
writable=$(find /proc/sys -path /proc/sys/net -prune -o -type f -writable -print | sort)
[ "$writable" = "$(find sysctls -type f -printf '/proc/sys/%f\n' | tr . / | sort)" ] ||
  fail "writable: $writable"
for file in $writable; do
  [ "$(stat --file-system --format %T "$file")" != proc ] || fail "$file is the machine's"
done
[ ! -w /sys/kernel ] || fail "/sys is writable"
for folder in /run /var/lib /var/log; do
  [ "$(df --output=source $folder | tail -1)" = rig ] || fail "$folder is the machine's"
done
while read -r hierarchy inode; do
  [ "$(stat --format %i "/sys/fs/cgroup/${hierarchy#name=}")" = "$inode" ] ||
    fail "the $hierarchy cgroup is not the rig's"
done <<<"$CGROUPS"
[ -z "$(ip route)" ] || fail "the network has a way out"

mkdir logs
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out certificate \
  -subj /CN=test -addext subjectAltName=IP:127.0.0.1
store=http://127.0.0.1:2379
etcd --data-dir /run/etcd --listen-client-urls $store --advertise-client-urls $store \
  --listen-peer-urls http://127.0.0.1:2380 &>logs/etcd &
containerd --config containerd.toml &>logs/containerd &
await grep -q 'ready to serve client requests' logs/etcd # or the API server waits to try again
# No controller watches the one node, so none would lift the taint that it gets as it joins.
# The cost estimate needs a newer etcd.
kube-apiserver --etcd-servers $store --bind-address 127.0.0.1 --advertise-address "$NODE_ADDRESS" \
  --tls-cert-file certificate --tls-private-key-file key --token-auth-file tokens \
  --authorization-mode RBAC --service-cluster-ip-range 10.96.0.0/24 \
  --kubelet-preferred-address-types InternalIP --service-account-issuer https://test \
  --service-account-key-file certificate --service-account-signing-key-file key \
  --disable-admission-plugins TaintNodesByCondition --enable-priority-and-fairness=false \
  --feature-gates SizeBasedListCostEstimate=false &>logs/apiserver &
await test -S /run/containerd/containerd.sock
await ctr --namespace k8s.io images import image.tar
await kubectl get --raw /readyz

alone=(--kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0)
kubelet --config kubelet.json --kubeconfig "$KUBECONFIG" --node-ip "$NODE_ADDRESS" \
  --housekeeping-interval 1m &>logs/kubelet &
kube-scheduler "${alone[@]}" &>logs/scheduler &
kube-controller-manager "${alone[@]}" --controllers "$CONTROLLERS" --root-ca-file certificate \
  --flex-volume-plugin-dir /run/flex --pvclaimbinder-sync-period 2s &>logs/controllers &
coredns &>logs/coredns &
await kubectl wait --for condition=Ready node/node1
await kubectl get serviceaccount default
