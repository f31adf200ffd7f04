"""Check the server's certificates, and give the launcher's own clients a way in."""

import datetime
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from triton_vllm_server.launcher.console import LaunchError
from triton_vllm_server.launcher.options import Options
from triton_vllm_server.launcher.supervision.probe import GrpcTarget

_PEM = serialization.Encoding.PEM


@dataclass(frozen=True)
class TlsSetup:
    triton_flags: list[str]
    target: GrpcTarget  # for the probe and the gateway


def secure(options: Options, url: str, folder: Path) -> TlsSetup:
    """Copy the credentials into `folder`, so that Triton and its probe always agree on them."""
    if options.tls_cert is None or options.tls_key is None:
        return TlsSetup([], GrpcTarget(url))
    chain = _certificates("--tls-cert", options.tls_cert)
    _check_dates(chain[0], options.tls_cert)
    key = _matching_key(chain[0], options.tls_key)
    authorities = _certificates("--tls-ca", options.tls_ca) if options.tls_ca else []
    client_authorities = []
    if options.tls_client_ca:
        client_authorities = _certificates("--tls-client-ca", options.tls_client_ca)

    def save(name: str, content: bytes) -> str:
        (folder / name).write_bytes(content)
        return str(folder / name)

    flags = [
        "--grpc-use-ssl=true",
        f"--grpc-server-cert={save('server.crt', _pem(chain))}",
        f"--grpc-server-key={save('server.key', key)}",
    ]
    own_cert = own_key = None
    if client_authorities:
        certificate, private_key = _own_identity()
        own_cert, own_key = save("own.crt", _pem([certificate])), save("own.key", private_key)
        trusted = save("clients.crt", _pem([*client_authorities, certificate]))
        flags += ["--grpc-use-ssl-mutual=true", f"--grpc-root-cert={trusted}"]
    roots = save("roots.crt", _pem([*chain, *authorities]))
    return TlsSetup(flags, GrpcTarget(url, True, roots, own_cert, own_key, _a_name(chain[0])))


def _certificates(flag: str, file: Path) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(_read(flag, file))
    except ValueError:
        raise LaunchError(f"{flag} {file} holds no PEM certificate.") from None


def _check_dates(certificate: x509.Certificate, file: Path) -> None:
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    if not start <= datetime.datetime.now(datetime.UTC) <= end:
        raise LaunchError(
            f"--tls-cert {file} is valid only from {start:%F} to {end:%F}.\nRenew it."
        )


def _matching_key(certificate: x509.Certificate, file: Path) -> bytes:
    content = _read("--tls-key", file)
    try:
        key = serialization.load_pem_private_key(content, password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise LaunchError(f"--tls-key {file} holds no unencrypted PEM private key.") from None
    if key.public_key() != certificate.public_key():
        raise LaunchError(
            f"--tls-key {file} is not the key of the first certificate in --tls-cert."
        )
    return content


def _read(flag: str, file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise LaunchError(f"cannot read {flag} {file}: {error.strerror}.") from None


def _a_name(certificate: x509.Certificate) -> str | None:
    """A name that the certificate is good for; loopback seldom is one."""
    try:
        others = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        names = others.get_values_for_type(x509.DNSName)
        for address in others.get_values_for_type(x509.IPAddress):
            names.append(f"[{address}]" if address.version == 6 else str(address))
    except x509.ExtensionNotFound:
        common = certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
        names = [str(each.value) for each in common]
    return names[0].replace("*", "llm-server") if names else None


def _own_identity() -> tuple[x509.Certificate, bytes]:
    """A self-signed client certificate that only this run's Triton trusts."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "llm-server")])
    now = datetime.datetime.now(datetime.UTC)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))
        .not_valid_after(now + datetime.timedelta(days=36_500))
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .sign(key, hashes.SHA256())
    )
    unencrypted = serialization.NoEncryption()
    return certificate, key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, unencrypted)


def _pem(certificates: list[x509.Certificate]) -> bytes:
    return b"".join(each.public_bytes(_PEM) for each in certificates)
