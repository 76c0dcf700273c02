"""etcd's certificates and login, which come from the environment, and its refusals of them."""

import os
import ssl

from hetccl.engine.errors import MismatchError, UsageError

_LOGIN = "set HETCCL_ETCD_USER and HETCCL_ETCD_PASSWORD"
# What etcd says, and the fix.
_REFUSALS = {
    b"authentication failed": _LOGIN,
    b"user name is empty": _LOGIN,
    b"authentication is not enabled": "unset HETCCL_ETCD_USER",
    b"permission denied": "set HETCCL_ETCD_USER to one who may read and write the prefix hetccl/",
    b"CommonName": "with a login, use a client certificate that has no CommonName",
}


def tls_context() -> ssl.SSLContext:
    authority, certificate, key = (
        os.environ.get(f"HETCCL_ETCD_{name}") or None for name in ("CACERT", "CERT", "KEY")
    )
    try:
        context = ssl.create_default_context(cafile=authority)
        if certificate:
            context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise UsageError(
            f"cannot load the certificates for etcd ({error}); give HETCCL_ETCD_CACERT, "
            "HETCCL_ETCD_CERT and HETCCL_ETCD_KEY the paths of PEM files that have no passphrase"
        ) from error
    return context


def login() -> dict[str, str] | None:
    """The user may be `NAME:PASSWORD`, as for etcdctl."""
    name, _, password = os.environ.get("HETCCL_ETCD_USER", "").partition(":")
    password = os.environ.get("HETCCL_ETCD_PASSWORD", password)
    return {"name": name, "password": password} if name else None


def is_expired(answer: bytes) -> bool:
    return b"invalid auth token" in answer or b"revision of auth store is old" in answer


def check_refusal(server: str, answer: bytes) -> None:
    for words, fix in _REFUSALS.items():
        if words in answer:
            raise MismatchError(f"refused: etcd at {server} says {words.decode()!r}; {fix}")


def tls_refusal(server: str, error: Exception) -> str:
    """Say why no further attempt on that server can go better. It is empty if one may."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return (
            f"refused: the certificate of etcd at {server} is not trusted "
            f"({error.verify_message}); set HETCCL_ETCD_CACERT, and use a name that it has"
        )
    if isinstance(error, ssl.SSLError) and "ALERT" in (error.reason or ""):
        return (
            f"refused: etcd at {server} has ended the TLS handshake ({error.reason}); set "
            "HETCCL_ETCD_CERT and HETCCL_ETCD_KEY to a client certificate that it trusts"
        )
    return ""
