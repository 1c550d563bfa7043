"""What the VM may reach, and who may reach it."""

from collections.abc import Collection
from typing import Any

from jaxserve.utils.errors import InvalidArgument
from scripts.deploy.gcloud import Gcloud
from scripts.deploy.machines import Facts

_WRITING_SCOPES = "/cloud-platform", "/devstorage.read_write", "/devstorage.full_control"


def grant_bucket(gcloud: Gcloud, bucket: str, account: str | None, machine: Facts | None) -> None:
    """Writing takes both a role for the account, given here, and a scope, which the VM gets when it is made."""
    if machine and not any(scope.endswith(_WRITING_SCOPES) for scope in machine.scopes):
        raise InvalidArgument("this VM was made without --bucket; run `delete --keep-disk`, and then this again")
    account = machine.account if machine else account
    account = account or gcloud.look("compute project-info describe").get("defaultServiceAccount", "ACCOUNT")
    grant = f"--member=serviceAccount:{account}", "--role=roles/storage.objectUser", "--condition=None"
    gcloud.change("storage buckets add-iam-policy-binding", f"gs://{bucket}", *grant)


def refuse_open_firewall(gcloud: Gcloud, place: Facts, ports: Collection[int], remedy: str) -> None:
    """The VM's public address leads to the same interface as its private one, so only the firewall tells them apart."""
    for rule in gcloud.look("compute firewall-rules list"):
        applies = (
            rule["network"].split("/")[-1] == place.network.split("/")[-1]
            and not rule.get("disabled")
            and "0.0.0.0/0" in rule.get("sourceRanges", ())
            and (not rule.get("targetTags") or set(rule["targetTags"]) & set(place.tags))
        )
        if applies and (exposed := [port for port in ports if any(_covers(a, port) for a in rule.get("allowed", ()))]):
            raise InvalidArgument(
                f"the firewall rule {rule['name']} would open port {exposed[0]} to the internet; narrow it, {remedy}"
            )


def _covers(allowed: dict[str, Any], port: int) -> bool:
    spans = [span.split("-") for span in allowed.get("ports", ["0-65535"])]
    return allowed["IPProtocol"] in ("tcp", "6", "all") and any(int(s[0]) <= port <= int(s[-1]) for s in spans)
