"""The commands of `scripts/tpu-vm`. Each can be run again, and whatever can be refused is refused before renting."""

import socket
import sys
from argparse import Namespace

import msgspec

from jaxserve.utils.errors import Error, InvalidArgument
from scripts.deploy import say
from scripts.deploy.access import grant_bucket, refuse_open_firewall
from scripts.deploy.bundle import Source, pack
from scripts.deploy.disk import Disk
from scripts.deploy.gcloud import Gcloud
from scripts.deploy.machines import Facts, Machine, Tpu, find_machine, find_tpu, machine_for
from scripts.deploy.model import Needs, check_model
from scripts.deploy.remote import Remote
from scripts.deploy.settings import LOOPBACK, Changes, Settings, check_complete
from scripts.deploy.sizing import check_fit
from scripts.deploy.slices import MEETING_PORTS, NO_DISK, Rollout, check_slice, hosts_of, on_every_host


def create(arguments: Namespace) -> None:
    tpu, changes = find_tpu(arguments.tpu), Changes(arguments.server_flags, arguments.internal)
    gcloud, source = _gcloud(arguments), Source()
    machine, disk = machine_for(gcloud, arguments.name, tpu, arguments.queued), Disk(gcloud, arguments.name)
    wanted = machine.type_of(tpu), arguments.spot
    if not (machine.facts or gcloud.dry_run) and (other := find_machine(gcloud, machine.name)).facts:
        machine = other  # rented the other way, and so refused below
    if facts := machine.facts:
        if not facts.ours:
            raise InvalidArgument(f"{machine.name} was not made by this script; use `deploy`, or another name")
        if (facts.type, facts.spot) != wanted:
            raise InvalidArgument(
                f"{machine.name} is already {_describe(machine)}; give the --tpu, --spot and --queued that made it, "
                "or `delete` it"
            )
    disk.check(tpu)

    settings, needs = changes.applied_to(Settings()), Needs()
    if not disk.gb:  # otherwise the disk has the rest of the settings
        check_complete(settings)
        if settings.options.model.startswith("/"):
            raise InvalidArgument(f"a new VM has no folder {settings.options.model}; start with a Hugging Face id")
    if not machine.ready:
        needs = _check(gcloud, settings, tpu, Facts("", "", network=arguments.network), arguments.disk_gb)
    if arguments.bucket:
        grant_bucket(gcloud, arguments.bucket, arguments.service_account, machine.facts)
    if not machine.ready:
        _rent(machine, disk, tpu, needs, arguments)
    _install(machine, disk, source, changes, arguments)


def deploy(arguments: Namespace) -> None:
    changes = Changes(arguments.server_flags, arguments.internal)
    machine = _running(arguments)
    _install(machine, Disk(machine.gcloud, machine.name), Source(), changes, arguments)


def status(arguments: Namespace) -> None:
    machine = _running(arguments, failure=Error)
    assert machine.facts
    _row("vm", f"{machine.name} in {machine.gcloud.zone}, {_describe(machine)}, {machine.facts.state}")
    settings = _deployed(machine, failure=Error)
    hosts = on_every_host(machine, lambda host: _host_status(host, settings))
    if arguments.dry_run:
        return
    options, found = settings.options, hosts[0]
    host = found["Address"].partition(" ")[0] if settings.internal else LOOPBACK
    guards = " with TLS" * bool(options.tls_cert) + ", key required" * bool(options.api_key)
    _row("model", options.model)
    _row("version", found["Version"])
    _row("listens", f"gRPC on {host}:{options.port}, HTTP on {host}:{options.http_port}{guards}")
    for index, one in enumerate(hosts):
        service = one.get("Problem") or f"{one['ActiveState']} ({one['SubState']}), {one['NRestarts']} restarts"
        _row(f"host {index}" if len(hosts) > 1 else "service", service)
    healthy = all(one.get("ActiveState") == "active" for one in hosts)
    if options.tls_client_ca:
        _row("health", "not asked, since that takes a client's certificate")
    else:
        _row("health", found["Health"] or "no answer")
        healthy &= '"SERVING"' in found["Health"]
    if not healthy:
        raise Error(f"the server is not serving; see `{_command('logs', machine)}`")


def logs(arguments: Namespace) -> None:
    hosts = hosts_of(_running(arguments))
    if arguments.host_index >= len(hosts):
        raise InvalidArgument(f"--host-index counts from 0, and the last host of {arguments.name} is {len(hosts) - 1}")
    hosts[arguments.host_index].logs(arguments.lines, arguments.follow)


def tunnel(arguments: Namespace) -> None:
    machine = _running(arguments)
    options = _deployed(machine).options
    grpc, http = arguments.port or options.port, arguments.http_port or options.http_port
    if grpc == http:
        raise InvalidArgument(f"--port and --http-port are both {grpc}; change one")
    for flag, port in ("--port", grpc), ("--http-port", http):
        try:
            socket.create_server((LOOPBACK, port)).close()
        except OSError:
            raise InvalidArgument(f"port {port} of this machine is not free; choose another with {flag}") from None
    say(f"gRPC on {LOOPBACK}:{grpc}, HTTP on http{'s' * bool(options.tls_cert)}://{LOOPBACK}:{http}; Ctrl-C ends this")
    Remote(machine).tunnel({grpc: options.port, http: options.http_port})


def delete(arguments: Namespace) -> None:
    gcloud = _gcloud(arguments)
    machine = find_machine(gcloud, arguments.name, arguments.tpu, arguments.queued)
    disk = Disk(gcloud, arguments.name)
    if machine.facts and not machine.facts.ours:
        raise InvalidArgument(f"{machine.name} was not made by this script, so delete it with gcloud")
    doomed: list[Machine | Disk] = [machine] if machine.facts else []
    is_slice = machine.facts is not None and machine.tpu.hosts > 1
    if is_slice and arguments.keep_disk:
        raise InvalidArgument(f"--keep-disk {NO_DISK}")
    if (disk.gb or (gcloud.dry_run and not is_slice)) and not arguments.keep_disk:
        doomed.append(disk)
    names = " and ".join(thing.name for thing in doomed)
    if not doomed:
        say(f"there is no {machine.name} to delete in {gcloud.zone} of {gcloud.project}")
    elif not (arguments.yes or arguments.dry_run):
        if not sys.stdin.isatty():
            raise InvalidArgument(f"this would delete {names}; give --yes")
        print(f"Delete {names} in {gcloud.zone} of {gcloud.project}? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise Error("nothing was deleted")
    for thing in doomed:
        thing.delete()
    if disk.gb and arguments.keep_disk:
        say(f"the disk {disk.name} is kept, and billed, until `{_command('delete', machine)}`")


def _check(gcloud: Gcloud, settings: Settings, tpu: Tpu, place: Facts, disk_gb: int | None) -> Needs:
    options = settings.options
    if tpu.hosts > 1 and disk_gb:
        raise InvalidArgument(f"--disk-gb {NO_DISK}")
    if settings.internal:
        refuse_open_firewall(gcloud, place, (options.port, options.http_port), "or use --no-internal and a tunnel")
    needs = check_model(options, settings.token) if options.model else Needs()
    if tpu.hosts > 1:
        check_slice(settings, needs)
        refuse_open_firewall(gcloud, place, MEETING_PORTS, "since the hosts of a slice may meet there, with no key")
    if options.model:
        check_fit(gcloud, options, tpu, needs.token)
    return needs._replace(disk_gb=max(needs.disk_gb, disk_gb or 0))


def _rent(machine: Machine, disk: Disk, tpu: Tpu, needs: Needs, arguments: Namespace) -> None:
    if new_disk := tpu.hosts == 1 and not disk.gb:
        disk.create(tpu, needs.disk_gb)
    try:
        machine.bring_up(tpu, disk.name, arguments)
    except Error:
        # The next try is likely to be in another zone, and would leave an empty disk here to be billed.
        if new_disk and machine_for(machine.gcloud, machine.name, tpu, arguments.queued).facts is None:
            disk.delete()
        raise


def _install(machine: Machine, disk: Disk, source: Source, changes: Changes, arguments: Namespace) -> None:
    assert machine.facts
    tpu, remote = machine.tpu, Remote(machine)
    remote.wait_for_ssh()  # alone, since the first ssh may make a key
    if tpu.hosts > 1:
        on_every_host(machine, Remote.wait_for_ssh)
    if has_disk := machine.facts.ours and tpu.hosts == 1:
        remote.mount_disk()
    old = None if arguments.reset else remote.read_settings()
    settings = changes.applied_to(old or Settings())
    if not arguments.dry_run:  # which does not know the old settings
        check_complete(settings)
    needs = _check(machine.gcloud, settings, tpu, machine.facts, arguments.disk_gb)
    if has_disk and needs.disk_gb > disk.gb > 0:
        disk.resize(needs.disk_gb)
        remote.mount_disk()
    if not arguments.dry_run:
        options = settings.options
        kinds = {
            "your Hugging Face token": needs.token,
            "an API key": options.api_key,
            "a handoff key": options.handoff_key,
        }
        secrets = [kind for kind, value in kinds.items() if value]
        say(f"sending {' and '.join([f'version {source.version}', *secrets])}")
    bundle = pack(source, msgspec.structs.replace(settings, token=needs.token))
    if tpu.hosts > 1:
        Rollout(machine, bundle).run()
    else:
        remote.install(bundle)
    if not arguments.dry_run:
        say(f"{machine.name} is serving {settings.options.model}; reach it with `{_command('tunnel', machine)}`")


def _host_status(host: Remote, settings: Settings) -> dict[str, str]:
    try:
        return host.status(settings)
    except Error as error:
        if not host.index:
            raise
        return {"Problem": str(error)}


def _gcloud(arguments: Namespace) -> Gcloud:
    return Gcloud(arguments.project, arguments.zone, arguments.dry_run)


def _running(arguments: Namespace, failure: type[Error] = InvalidArgument) -> Machine:
    gcloud = _gcloud(arguments)
    machine = find_machine(gcloud, arguments.name, arguments.tpu, arguments.queued)
    if machine.facts is None and Disk(gcloud, machine.name).gb:
        raise failure(f"{machine.name} was preempted or deleted, and its disk is kept; `create` brings it back")
    if machine.facts is None:
        raise InvalidArgument(f"there is no {machine.name} in {gcloud.zone} of {gcloud.project}; check --zone")
    if not machine.ready:
        raise failure(f"{machine.name} is {machine.facts.state}; `create` waits for it or brings it back")
    return machine


def _deployed(machine: Machine, failure: type[Error] = InvalidArgument) -> Settings:
    if (settings := Remote(machine).read_settings()) is None and not machine.gcloud.dry_run:
        raise failure(f"{machine.name} has no server yet; run `{_command('deploy', machine)} --model MODEL`")
    return settings or Settings()


def _describe(machine: Machine) -> str:
    assert machine.facts
    return f"a {'spot ' * machine.facts.spot}{machine.facts.type} {machine.KIND}"


def _command(word: str, machine: Machine) -> str:
    return f"scripts/tpu-vm {word} {machine.name} --zone {machine.gcloud.zone} --project {machine.gcloud.project}"


def _row(label: str, text: str) -> None:
    print(f"{label:<8} {text}", flush=True)
