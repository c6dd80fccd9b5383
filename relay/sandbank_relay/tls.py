"""The relay's certificate and key, checked before it starts."""

import ssl
from pathlib import Path
from typing import NoReturn

from .errors import StartupError
from .settings import Settings

_CERT, _KEY = "--tls-cert (SANDBANK_TLS_CERT)", "--tls-key (SANDBANK_TLS_KEY)"
_MISMATCH = ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED")


def tls_context(settings: Settings) -> ssl.SSLContext | None:
    """None where the settings ask for plain HTTP."""
    if settings.tls_cert is None:
        if settings.tls_key is not None:
            raise StartupError(f"A TLS key needs its certificate. Give that with {_CERT}.")
        return None
    cert, key = settings.tls_cert, settings.tls_key or settings.tls_cert
    _check(cert, "certificate", _CERT)
    _check(key, "private key", _KEY)

    def refuse_to_prompt() -> NoReturn:
        raise StartupError(
            f"The key in {key} has a passphrase. Make a copy without one, with "
            f"`openssl pkey -in KEY -out COPY`, and give that with {_KEY}."
        )

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(cert, key, refuse_to_prompt)
    except ssl.SSLError as error:
        if error.reason in _MISMATCH:
            raise StartupError(
                f"The key in {key} does not belong to the first certificate in {cert}. "
                "Give the pair that was issued together, with the relay's own certificate first."
            ) from None
        raise StartupError(
            f"Cannot use the certificate in {cert} with the key in {key}: "
            f"{error.reason or 'one of them is damaged'}. Copy or issue them again."
        ) from None
    return context


def _check(path: Path, kind: str, option: str) -> None:
    """OpenSSL's own errors do not say which of the two files they mean."""
    try:
        with path.open("rb") as file:
            found = any(f"{kind.upper()}-----".encode() in line for line in file)
    except OSError as error:
        raise StartupError(
            f"Cannot read the TLS {kind} {path}: {error.strerror}. Check {option}."
        ) from None
    if not found:
        raise StartupError(f"{path} holds no {kind} in PEM form. Give one with {option}.")
