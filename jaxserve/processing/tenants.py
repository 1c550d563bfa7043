"""Names the tenants, and holds what the operator has set for each."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from hashlib import pbkdf2_hmac, sha256

from jaxserve.config.options import Options
from jaxserve.utils.errors import InvalidArgument
from jaxserve.utils.files import parse_in_range

ANONYMOUS = "anonymous"  # how the tenant "" is shown: all callers with neither a key nor a certificate
EVERYONE = "*"
LEAST_WEIGHT = 0.001
MOST_WEIGHT = 1000
_NAME = re.compile(r"key-[0-9a-f]{12}(\+cert-[0-9a-f]{16})?|cert-[0-9a-f]{16}")


@cache
def key_name(key: str) -> str:
    """Returns a key's public name. The digest is slow, so that the name is no quick way to test guesses."""
    return "key-" + pbkdf2_hmac("sha256", key.encode(), b"jaxserve tenant", 20_000, dklen=6).hex()


def certificate_name(certificate: bytes) -> str:
    """Returns the public name of a certificate in DER, which has the start of its SHA-256 fingerprint."""
    return "cert-" + sha256(certificate).hexdigest()[:16]


def without_keys(options: Options) -> Options:
    """Returns options that hold no API key, and have its name wherever a key stood for a tenant."""

    def named(flag: str, words: Sequence[str]) -> tuple[str, ...]:
        return tuple(word if word == EVERYONE else _name(options, flag, word) for word in words)

    weights = map(_split, options.tenant_weight)
    return replace(
        options,
        api_key=(),
        tenant_weight=tuple(f"{_name(options, '--tenant-weight', word)}={weight}" for word, weight in weights),
        priority_tenant=named("--priority-tenant", options.priority_tenant),
        admin_tenant=named("--admin-tenant", options.admin_tenant),
    )


class Tenants:
    def __init__(self, options: Options) -> None:
        """`options` must call tenants by their names."""
        self._weights: dict[str, float] = {}
        for name, weight in map(_split, options.tenant_weight):
            if self._weights.setdefault(name, weight) != weight:
                raise InvalidArgument("--tenant-weight gives one tenant two weights; keep one")
        self._privileged = set(options.priority_tenant)
        self._admins = set(options.admin_tenant)

    @property
    def named(self) -> set[str]:
        """The tenants that have a weight or a privilege in the queue."""
        return self._weights.keys() | self._privileged - {EVERYONE}

    def weight(self, tenant: str) -> float:
        return next((self._weights[name] for name in _names(tenant) if name in self._weights), 1)

    def privileged(self, tenant: str) -> bool:
        return not self._privileged.isdisjoint([EVERYONE, *_names(tenant)])

    def is_admin(self, tenant: str) -> bool:
        return not self._admins.isdisjoint([EVERYONE, *_names(tenant)])


def _names(tenant: str) -> list[str]:
    """Returns the names under which a setting applies to a tenant: its own, its certificate's, and then its key's."""
    return [tenant, *reversed(tenant.split("+"))]


def _split(entry: str) -> tuple[str, float]:
    word, _, number = entry.rpartition("=")
    try:
        return word, parse_in_range(float, LEAST_WEIGHT, MOST_WEIGHT, number)
    except ValueError:
        raise InvalidArgument(f"--tenant-weight takes TENANT=WEIGHT, from {LEAST_WEIGHT} to {MOST_WEIGHT}") from None


def _name(options: Options, flag: str, word: str) -> str:
    """No error quotes the word, which may be a mistyped key."""
    if word in options.api_key:
        return key_name(word)
    key = word.partition("+")[0]
    # A prefill server's tenants have the keys of its decode servers.
    known = options.role == "prefill" or not key.startswith("key-") or key in map(key_name, options.api_key)
    if not (_NAME.fullmatch(word) and known):
        raise InvalidArgument(f"{flag} has an unknown tenant; give one of the --api-key keys, or a name from /metrics")
    return word
