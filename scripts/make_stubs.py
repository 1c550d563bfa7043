"""Generates the Python stubs from `protos/`, into the checkout or into the folder given."""

import sys
from pathlib import Path

from grpc_tools import protoc

ROOT = Path(__file__).resolve().parent.parent


def give_own_pool(stub: Path) -> None:
    """Another engine's published stubs declare the same names, and protobuf's default pool refuses a name twice."""
    before, after = stub.read_text().split("_descriptor_pool.Default()")
    stub.write_text(f"{before}_descriptor_pool.DescriptorPool(){after}")


if __name__ == "__main__":
    out = Path(sys.argv[1]) if len(sys.argv) > 1 else ROOT
    outputs = [f"--{kind}_out={out}" for kind in ("python", "pyi", "grpc_python")]
    if status := protoc.main(["protoc", f"-I{ROOT / 'protos'}", *outputs, *map(str, ROOT.glob("protos/**/*.proto"))]):
        sys.exit(status)
    for stub in out.glob("jaxserve/compat/*_pb2.py"):
        give_own_pool(stub)
