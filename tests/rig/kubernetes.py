"""A real Kubernetes cluster of one node, in namespaces and cgroups of its own. Its pods really run.

The node's CPU and GPU counts are made up, a volume is a folder, and the one image is BusyBox, to
which an overlay adds this machine's Python. There is no registry, and no kube-proxy: only headless
Services work.
"""

import hashlib
import io
import json
import os
import platform
import secrets
import shlex
import signal
import sys
import sysconfig
import tarfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import yaml

from tests.rig import cgroups, namespaces
from tests.rig.sandbox import PYTHON, SYSTEM_PATH
from tests.support.cli import GUARD, MALLOC_TUNING, ROOT, wait_for

PROGRAMS = ROOT / ".venv/kubernetes"
IMAGE = "localhost/box:1"
NODE_ADDRESS = "10.99.0.1"
CPUS, GPUS = 16, 3
# What the kubelet would set, for the whole machine.
SYSCTLS = {
    "vm.overcommit_memory": 1,
    "vm.panic_on_oom": 0,
    "kernel.panic": 10,
    "kernel.panic_on_oops": 1,
    "kernel.keys.root_maxkeys": 1_000_000,
    "kernel.keys.root_maxbytes": 25_000_000,
}
CONTROLLERS = (
    *("job", "ttl-after-finished", "garbage-collector", "pod-garbage-collector", "disruption"),
    *("namespace", "resourcequota", "serviceaccount", "root-ca-certificate-publisher"),
    *("clusterrole-aggregation", "endpointslice", "persistentvolume-binder"),
    *("persistentvolume-protection", "persistentvolumeclaim-protection"),
)
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "address": NODE_ADDRESS,
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "clusterDNS": [NODE_ADDRESS],
    "clusterDomain": "cluster.local",
    "resolvConf": "",
    "makeIPTablesUtilChains": False,
    "hairpinMode": "none",
    "volumePluginDir": "/run/flex",
    "failSwapOn": False,
    # The defaults need CAP_SYS_RESOURCE.
    "oomScoreAdj": 0,
    "maxOpenFiles": 10_000,
    # A full disk must not cost a pod, or the image.
    "evictionHard": {"memory.available": "100Mi"},
    "imageGCHighThresholdPercent": 100,
}
CONTAINERD = """
version = 2
root = "{folder}/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{image}"
restrict_oom_score_adj = true
disable_apparmor = true  # it would load a profile into the machine's kernel
cni = {{bin_dir = "{programs}/cni", conf_dir = "{folder}/cni"}}
"""
POD_NETWORK = {
    "type": "bridge",
    "isGateway": True,
    "ipam": {
        "type": "host-local",
        "subnet": "10.244.0.0/16",
        "routes": [{"dst": f"{NODE_ADDRESS}/32"}],
    },
}
COREFILE = f"""
.:53 {{
  bind {NODE_ADDRESS}
  kubernetes cluster.local in-addr.arpa {{
    kubeconfig kubeconfig test
  }}
}}
"""
WORKLOADS = "jobs,pods,services,configmaps,secrets"


@cache
def why_not():
    """The reason that this machine cannot run the cluster, if it cannot."""
    if reason := namespaces.why_not("openssl"):
        return reason
    if not (groups := cgroups.current()):
        return "the Kubernetes rig needs cgroup v1, and this machine has only v2"
    if closed := [str(path) for path in groups.values() if not os.access(path, os.W_OK)]:
        return f"cannot make a cgroup in {closed[0]}"
    if not PROGRAMS.exists():
        return "Kubernetes not found; scripts/test fetches it where there is micromamba"
    return None


def read_sysctls():
    return {name: Path("/proc/sys", *name.split(".")).read_text() for name in SYSCTLS}


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


def make_tar(files, links=()):
    """`links` holds pairs of a name and its target. A content of None makes a folder."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.mode, entry.size = 0o755, len(content or b"")
            if content is None:
                entry.type, entry.mode = tarfile.DIRTYPE, 0o1777
            archive.addfile(entry, io.BytesIO(content or b""))
        for name, target in links:
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = tarfile.SYMTYPE, target
            archive.addfile(entry)
    return buffer.getvalue()


def make_image():
    """BusyBox, as `docker save` would write it. It sleeps, so it is the pause image too."""
    busybox = PROGRAMS / "bin/busybox"
    applets = set(namespaces.output([busybox, "--list"]).split()) - {"busybox"}
    files = {
        "bin/busybox": busybox.read_bytes(),
        "etc/passwd": b"root:x:0:0::/root:/bin/sh\n",
        "root": None,
        "tmp": None,
    }
    layer = make_tar(files, [(f"bin/{name}", "busybox") for name in applets])
    config = {
        "os": "linux",
        "architecture": "arm64" if platform.machine() == "aarch64" else "amd64",
        "config": {"Env": [f"PATH={SYSTEM_PATH}"], "Cmd": ["/bin/sleep", "9999999"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
    described = {"config.json": config, "manifest.json": manifest}
    return make_tar(
        {k: json.dumps(v).encode() for k, v in described.items()} | {"layer.tar": layer}
    )


def manifest(kind, name, **fields):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **fields}


class Kubernetes:
    def __init__(self, folder):
        self.folder, self._sysctls = folder, read_sysctls()
        self.env = {"KUBECONFIG": str(folder / "kubeconfig"), "KUBECACHEDIR": str(folder / "cache")}
        self._write_configuration()
        self.overlay = self._write_overlay()
        kinds = ("cgroup", "ipc", "mnt", "net", "pid", "uts")
        env = self.env | {
            "PATH": f"{PROGRAMS}/bin:{SYSTEM_PATH}",
            "HOME": str(folder),
            "NODE_ADDRESS": NODE_ADDRESS,
            "CONTROLLERS": ",".join(f"{name}-controller" for name in CONTROLLERS),
            "OUTER_NAMESPACES": " ".join(str(Path("/proc/self/ns", k).readlink()) for k in kinds),
            "GOGC": "200",  # more memory, for less of the cores
        }
        script = shlex.join(["source", str(Path(__file__).with_suffix(".sh"))])
        wrapper = (sys.executable, "-I", "-S", cgroups.__file__)
        self._inside = namespaces.Namespaces(folder, script, env, wrapper)
        self.enter = self._inside.enter_network
        gpus = {"nvidia.com/gpu": str(GPUS)}
        patch = json.dumps({"status": {"capacity": gpus, "allocatable": gpus}})
        self.kubectl("patch", "node", "node1", "--subresource=status", "--patch", patch)

    def kubectl(self, *argv, input=None):
        """What kubectl prints, run as the administrator. It must succeed."""
        command = [*self.enter, PROGRAMS / "bin/kubectl", *argv]
        return namespaces.output(command, input=input, env=self.env | {"HOME": str(self.folder)})

    def kubeconfig(self, token):
        server = {
            "server": "https://127.0.0.1:6443",
            "certificate-authority": str(self.folder / "certificate"),
        }
        return {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
        }

    def kill_pods(self):
        """Kills the processes of every pod."""
        pods = Path(f"/proc/{self._inside.init}/root/sys/fs/cgroup/pids/kubepods")
        for group, _, _ in os.walk(pods):
            pids = []
            with suppress(OSError):  # the kubelet removed the group
                pids = Path(group, "cgroup.procs").read_text().split()
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)

    def close(self):
        status = self._inside.close()
        assert read_sysctls() == self._sysctls, "the kubelet changed this machine's settings"
        assert status == 0, (self.folder / "console.log").read_text()

    def _write_configuration(self):
        folder, token = self.folder, secrets.token_hex()
        files = {
            "tokens": f"{token},admin,1,system:masters\n",
            "kubeconfig": self.kubeconfig(token),
            "kubelet.json": KUBELET,
            "containerd.toml": CONTAINERD.format(folder=folder, image=IMAGE, programs=PROGRAMS),
            "cni/pods.conflist": {"cniVersion": "0.4.0", "name": "pods", "plugins": [POD_NETWORK]},
            "Corefile": COREFILE,
        }
        # The kubelet offers every CPU that is listed, and puts pods on those that are online.
        real = sorted(os.sched_getaffinity(0))
        files["system/cpu/online"] = ",".join(map(str, real))
        for cpu in {*range(CPUS), *real}:
            files[f"system/cpu/cpu{cpu}/topology/core_id"] = f"{cpu}\n"
            files[f"system/cpu/cpu{cpu}/topology/physical_package_id"] = "0\n"
        write_files(folder, files | {f"sysctls/{k}": f"{v}\n" for k, v in SYSCTLS.items()})
        (folder / "image.tar").write_bytes(make_image())

    def _write_overlay(self):
        """Gives the image a Python with our dependencies and the guard, but not our code."""
        prefix, python = self.folder / "python", Path(os.path.realpath(sys.executable))
        packages = sysconfig.get_path("purelib")
        pth = f"lib/python{sysconfig.get_python_version()}/site-packages/image.pth"
        write_files(
            prefix, {"pyvenv.cfg": f"home = {python.parent}\n", pth: f"{GUARD}\n{packages}\n"}
        )
        (prefix / "bin").mkdir()
        (prefix / "bin/python").symlink_to(python)
        shown = ("/usr", "/lib", "/lib64", "/etc/alternatives", sys.base_prefix, packages, GUARD)
        mounts = {str(path): Path(path).resolve() for path in shown if Path(path).exists()}
        mounts[str(Path(PYTHON).parents[1])] = prefix
        env = {
            "OMP_NUM_THREADS": "1",
            "GLIBC_TUNABLES": MALLOC_TUNING,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        agent = {
            "name": "agent",
            "imagePullPolicy": "Never",
            "env": [{"name": name, "value": value} for name, value in env.items()],
            "volumeMounts": [
                {"name": f"rig-{number}", "mountPath": place, "readOnly": True}
                for number, place in enumerate(mounts)
            ],
        }
        volumes = [
            {"name": f"rig-{number}", "hostPath": {"path": str(path)}}
            for number, path in enumerate(mounts.values())
        ]
        overlay = self.folder / "overlay.yaml"
        overlay.write_text(yaml.safe_dump({"volumes": volumes, "containers": [agent]}))
        return overlay


class Tenant:
    """What a user is given of a cluster: a namespace, and a volume that all its pods can write."""

    image, python, node_address, claim = IMAGE, PYTHON, NODE_ADDRESS, "shared"

    def __init__(self, cluster, folder):
        self.cluster, self.folder, self.volume = cluster, folder, folder / "volume"
        self.enter, self.overlay = cluster.enter, cluster.overlay
        self.namespace = f"test-{secrets.token_hex(4)}"
        self.options = [
            *("--provider", "kubernetes", "--namespace", self.namespace, "--image", self.image),
            *("--volume", self.claim, "--pod-overlay", str(self.overlay), "--python", self.python),
        ]
        self.volume.mkdir(parents=True)
        size, modes = {"storage": "10Gi"}, {"accessModes": ["ReadWriteMany"]}
        volume = modes | {"capacity": size, "hostPath": {"path": str(self.volume)}}
        claim = modes | {"resources": {"requests": size}, "volumeName": self.namespace}
        items = [
            manifest("Namespace", self.namespace),
            manifest("PersistentVolume", self.namespace, spec=volume),
            manifest("PersistentVolumeClaim", self.claim, spec=claim),
        ]
        self.kubectl("create", "--validate=false", "-f", "-", input=yaml.safe_dump_all(items))
        wait_for(self._is_ready, 60)

    def sign_in(self, cli):
        cli.program = (*self.enter, *cli.program)
        cli.env |= self.cluster.env | {"PATH": f"{PROGRAMS}/bin:{cli.env['PATH']}"}
        cli.env.pop("NETWORK_GUARD_LOG")  # there is no way out, and it would refuse the node

    def kubectl(self, *argv, input=None):
        return self.cluster.kubectl("--namespace", self.namespace, *argv, input=input)

    def evict(self, pod):
        """Evicts a pod, as draining its node would."""
        name = pod.removeprefix("pod/")
        eviction = manifest("Eviction", name) | {"apiVersion": "policy/v1"}
        path = f"/api/v1/namespaces/{self.namespace}/pods/{name}/eviction"
        self.kubectl("create", "--raw", path, "-f", "-", input=json.dumps(eviction))

    def leftovers(self):
        """What was made in the namespace and is still there, such as `job.batch/run1`."""
        names = self.kubectl("get", WORKLOADS, "--output=name").split()
        return [name for name in names if name != "configmap/kube-root-ca.crt"]

    def kubeconfig_for(self, service_account):
        token = self.kubectl("create", "token", service_account).strip()
        name = f"{service_account}.kubeconfig"
        write_files(self.folder, {name: self.cluster.kubeconfig(token)})
        return self.folder / name

    def close(self):
        # By force, so that the next test has the GPUs at once.
        now = ("--wait=false", "--force", "--grace-period=0")
        self.kubectl("delete", f"{WORKLOADS},persistentvolumeclaims", "--all", *now)
        self.kubectl("delete", "persistentvolume", self.namespace, *now)
        self.cluster.kill_pods()  # or the kubelet would still wait out their grace periods

    def _is_ready(self):
        found = self.kubectl("get", "serviceaccounts,configmaps,persistentvolumeclaims")
        return all(word in found for word in ("serviceaccount/default", "kube-root-ca", "Bound"))
