"""`jaxserve bench` measures running servers under load."""

from argparse import Namespace
from contextlib import ExitStack
from functools import partial

import uvloop

from jaxserve.cli.experiment import conduct, load_settings
from jaxserve.cli.parser import given
from jaxserve.cli.terminal import open_client
from jaxserve.client import DEFAULT_ADDRESS, Client
from jaxserve.core.params import Prompt
from jaxserve.rpc.connection import Connection
from jaxserve.tools.bench.driver import Target, drive
from jaxserve.tools.bench.run import Run, Subject, unique_labels
from jaxserve.tools.bench.settings import DEFAULT_TIMEOUT
from jaxserve.tools.bench.workload import Workload, make_workload
from jaxserve.utils.errors import Error, InvalidArgument
from jaxserve.v1 import inference_pb2 as pb


def run(arguments: Namespace) -> None:
    settings = load_settings(arguments)
    addresses = arguments.server or [DEFAULT_ADDRESS]
    keys = arguments.tenant_keys or []
    if keys and "api_key" not in given(arguments, "connection."):
        setattr(arguments, "connection.api_key", keys[0])
    with ExitStack() as stack:
        clients = [stack.enter_context(open_client(address, arguments)) for address in addresses]
        infos = [client.info() for client in clients]
        context = min(info.max_model_len for info in infos)
        workload = make_workload(settings, context, partial(_encode, clients[0]))
    if (keys or workload.tenants > 1) and len(keys) != workload.tenants:
        raise InvalidArgument(f"the load has {workload.tenants} tenants (--num-tenants), so give as many --tenant-keys")
    for address, info in zip(addresses, infos, strict=True):
        if unknown := [name for name in arguments.adapter if name not in info.adapters and name != info.model]:
            raise InvalidArgument(f"{address} has no adapter {unknown[0]!r}; give it to the server's --lora-modules")

    sampling = pb.SamplingParams(temperature=arguments.temperature, top_p=arguments.top_p)
    labels = unique_labels([_label(info, infos) for info in infos])
    reach = given(arguments, "connection.")
    subjects = []
    for label, address, info in zip(labels, addresses, infos, strict=True):
        tenants = [Connection(address, **reach | {"api_key": key}) for key in keys]
        timeout = settings.timeout or DEFAULT_TIMEOUT
        target = Target(label, Connection(address, **reach), info, sampling, timeout, tenants, arguments.adapter)
        subjects.append(Subject(label, partial(_measure, target, workload)))
    served = dict.fromkeys(f"{info.model} on {info.devices} x {info.platform}" for info in infos)
    runs = conduct(arguments, f"Measured: {'; '.join(served)}", workload, subjects)
    if not all(run.completed for run in runs):
        raise Error("every request of a run failed")


def _measure(target: Target, workload: Workload, rate: float) -> Run:
    return uvloop.run(drive(target, workload, rate))


def _encode(client: Client, prompt: Prompt) -> list[int] | None:
    try:
        return client.tokenize(prompt)
    except InvalidArgument as error:
        if "max_model_len" in str(error):
            return None
        raise InvalidArgument(f"the server cannot tokenize the text of --dataset: {error}") from None


def _label(info: pb.GetInfoResponse, infos: list[pb.GetInfoResponse]) -> str:
    """Returns a server's label: its batching, and whatever other options set it apart."""
    others = sorted(name for name in info.options if name != "batching")
    apart = [name for name in others if any(other.options.get(name) != info.options[name] for other in infos)]
    return ",".join([info.options["batching"], *(f"{name}={info.options[name]}" for name in apart)])
