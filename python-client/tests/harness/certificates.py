"""A certificate authority of the test's own, made with the `openssl` program."""

import subprocess


class Authority:
    def __init__(self, folder):
        folder.mkdir()
        self.folder = folder
        self.file, self._key = self._make("authority")

    def issue(self, name, hosts="IP:127.0.0.1"):
        """The `[tls]` section of a farm with a certificate for `hosts`."""
        cert_file, key_file = self._make(
            name,
            *("-CA", self.file, "-CAkey", self._key),
            *("-addext", f"subjectAltName={hosts}"),
            *("-addext", "basicConstraints=critical,CA:FALSE"),
        )
        return {"cert_file": cert_file, "key_file": key_file}

    def _make(self, name, *options):
        certificate, key = self.folder / f"{name}.crt", self.folder / f"{name}.key"
        command = ["openssl", "req", "-x509", "-nodes", "-days", "2", "-subj", f"/CN={name}"]
        command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
        command += ["-out", certificate, "-keyout", key, *options]
        subprocess.run(command, check=True, capture_output=True)
        return certificate, key
