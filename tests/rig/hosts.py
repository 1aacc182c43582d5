"""A user's own hosts, with the key and the known_hosts that the user would have."""

import subprocess

from tests.rig.sandbox import LOGIN, PYTHON, Sandbox, free_port, make_key

PAM = """auth required pam_exec.so quiet expose_authtok /bin/grep -qazx {code}
auth required pam_permit.so
account required pam_permit.so
session required pam_permit.so
"""
SECOND_FACTOR = (
    "UsePAM yes",
    "KbdInteractiveAuthentication yes",
    "AuthenticationMethods publickey,keyboard-interactive",
)


def certify(authority, key, principal, *flags):
    """Writes KEY-cert.pub."""
    sign = ["ssh-keygen", "-q", "-s", authority, "-I", "test", "-n", principal, *flags]
    subprocess.run([*sign, f"{key}.pub"], check=True)


class Hosts:
    def __init__(self, folder, ssh_folder, show=()):
        self.folder, self.ssh_folder, self._show = folder, ssh_folder, show
        for path in (folder, ssh_folder):
            path.mkdir(parents=True, exist_ok=True)
        self.public_key = make_key(ssh_folder / "id_ed25519")
        self.sandboxes = []

    def add(self, home=None, known=True, kinds=("ed25519",), code=None, authority=None, keys=()):
        """Only the last kind of host key is listed as known.

        `code` is a second factor to ask for. `authority` is a key that certifies the host, and
        whose user certificates it accepts. `keys` are further public keys to accept.
        """
        folder = self.folder / str(len(self.sandboxes))
        folder.mkdir()
        public = [make_key(folder / kind, kind) for kind in kinds]
        private = [(folder / kind).read_text() for kind in kinds]
        authorized, settings = [self.public_key, *keys], []
        if code:
            (folder / "etc/pam.d").mkdir(parents=True)
            (folder / "etc/pam.d/sshd").write_text(PAM.format(code=code))
            settings += SECOND_FACTOR
        if authority:
            certify(authority, folder / kinds[0], "127.0.0.1", "-h")
            (folder / "etc").mkdir(exist_ok=True)
            (folder / f"{kinds[0]}-cert.pub").rename(folder / "etc/host-cert.pub")
            settings.append("HostCertificate /etc/host-cert.pub")
            authorized.append(f"cert-authority {authority.with_suffix('.pub').read_text().strip()}")
        host = Sandbox(
            folder,
            "127.0.0.1",
            free_port(),
            private,
            authorized,
            home=home,
            show=self._show,
            settings=settings,
        )
        host.name, host.public_key = f"{LOGIN}@127.0.0.1:{host.port}", public[-1]
        self.sandboxes.append(host)
        if known:
            with (self.ssh_folder / "known_hosts").open("a") as file:
                file.write(f"[127.0.0.1]:{host.port} {public[-1]}\n")
        return host.wait_until_listening()

    def options(self, *names):
        (self.folder / "hosts.txt").write_text("\n".join(names))
        return ["--provider", "ssh", "--hosts", self.folder / "hosts.txt", "--python", PYTHON]

    def close(self):
        for host in self.sandboxes:
            host.kill()
        assert not any(host.strangers for host in self.sandboxes)
