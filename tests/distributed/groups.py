"""Several servers that work as one."""

from contextlib import ExitStack, contextmanager

from tests.forked import ForkedServer
from tests.ports import free_ports

KEY = "--handoff-key", "between-servers"


def begin(stack, *arguments, **settings):
    """Starts a server, and does not wait for it."""
    server = ForkedServer(*arguments, **settings)
    stack.push(server)
    return server


def begin_hosts(stack, *arguments, count=2, of_follower=(), **settings):
    common = *arguments, "--coordinator", f"127.0.0.1:{free_ports(1)[0]}", "--num-hosts", count
    return [
        begin(stack, *common, "--host-index", index, *of_follower * bool(index), **settings) for index in range(count)
    ]


def wait_for(leader, *followers):
    leader.wait_for("SERVING")
    for follower in followers:
        follower.wait_for("FOLLOWING")


@contextmanager
def hosts(*arguments):
    with ExitStack() as stack:
        wait_for(*(group := begin_hosts(stack, *arguments)))
        yield group


def prefill_flags(*servers):
    for server in servers:
        server.wait_for("Starting")
    return "--role", "decode", *KEY, *(word for server in servers for word in ("--prefill-server", server.address))


@contextmanager
def split_servers(decode, *prefills, engine=None):
    """Each is given by its arguments."""
    with ExitStack() as stack:
        others = [begin(stack, "--role", "prefill", *KEY, *arguments, engine=engine) for arguments in prefills]
        servers = [begin(stack, *decode, *prefill_flags(*others), engine=engine), *others]
        for server in servers:
            server.wait_for("SERVING")
        yield servers
