"""Names the tenants, and holds what the operator has set for each."""

import math
import re
from collections.abc import Callable
from functools import cache, partial
from hashlib import pbkdf2_hmac, sha256

from jaxserve.config.options import Options
from jaxserve.utils.errors import InvalidArgument
from jaxserve.utils.files import parse_in_range

ANONYMOUS = "anonymous"  # how the tenant "" is shown: all callers with neither a key nor a certificate
LEAST_WEIGHT, MOST_WEIGHT = 0.001, 1000
_NAME = re.compile(r"key-[0-9a-f]{12}(\+cert-[0-9a-f]{16})?|cert-[0-9a-f]{16}")


@cache
def key_name(key: str) -> str:
    """Returns a key's public name. The digest is slow, so that the name is no quick way to test guesses."""
    return "key-" + pbkdf2_hmac("sha256", key.encode(), b"jaxserve tenant", 20_000, dklen=6).hex()


def certificate_name(certificate: bytes) -> str:
    """Returns the public name of a certificate in DER, which has the start of its SHA-256 fingerprint."""
    return "cert-" + sha256(certificate).hexdigest()[:16]


class Tenants:
    def __init__(self, options: Options, name_of: Callable[[str, str], str] | None = None) -> None:
        """`name_of` turns a flag and the operator's word for a tenant into its name."""
        name_of = name_of or partial(_served_name, options)
        self._weights: dict[str, float] = {}
        for entry in options.tenant_weight:
            word, _, number = entry.rpartition("=")
            try:
                weight = parse_in_range(float, LEAST_WEIGHT, MOST_WEIGHT, number) if word else math.nan
            except ValueError:
                weight = math.nan
            if math.isnan(weight):
                raise InvalidArgument(f"--tenant-weight takes TENANT=WEIGHT, from {LEAST_WEIGHT} to {MOST_WEIGHT}")
            if self._weights.setdefault(name_of("--tenant-weight", word), weight) != weight:
                raise InvalidArgument("--tenant-weight gives one tenant two weights; keep one")
        self._everyone_privileged = "*" in options.priority_tenant
        self._privileged = {name_of("--priority-tenant", word) for word in options.priority_tenant if word != "*"}

    def weight(self, tenant: str) -> float:
        return next((self._weights[name] for name in _names(tenant) if name in self._weights), 1)

    def privileged(self, tenant: str) -> bool:
        return self._everyone_privileged or not self._privileged.isdisjoint(_names(tenant))


def _names(tenant: str) -> list[str]:
    """Returns the names under which a setting applies to a tenant: its own, its certificate's, and then its key's."""
    return [tenant, *reversed(tenant.split("+"))]


def _served_name(options: Options, flag: str, word: str) -> str:
    """No error quotes the word, which may be a mistyped key."""
    if word in options.api_key:
        return key_name(word)
    key = word.partition("+")[0]
    # A prefill server's tenants have the keys of its decode servers.
    known = options.role == "prefill" or not key.startswith("key-") or key in map(key_name, options.api_key)
    if not (_NAME.fullmatch(word) and known):
        raise InvalidArgument(f"{flag} has an unknown tenant; give one of the --api-key keys, or a name from /metrics")
    return word
