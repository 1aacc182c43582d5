"""A user's own hosts, with the key and the known_hosts that the user would have."""

from tests.rig.sandbox import LOGIN, PYTHON, Sandbox, free_port, make_key


class Hosts:
    def __init__(self, folder, ssh_folder, show=()):
        self.folder, self.ssh_folder, self._show = folder, ssh_folder, show
        for path in (folder, ssh_folder):
            path.mkdir(parents=True, exist_ok=True)
        self.public_key = make_key(ssh_folder / "id_ed25519")
        self.sandboxes = []

    def add(self, home=None, known=True, kinds=("ed25519",)):
        """Only the last kind of host key is listed as known."""
        folder = self.folder / str(len(self.sandboxes))
        folder.mkdir()
        public = [make_key(folder / kind, kind) for kind in kinds]
        private = [(folder / kind).read_text() for kind in kinds]
        host = Sandbox(
            folder, "127.0.0.1", free_port(), private, [self.public_key], home=home, show=self._show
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
