"""Generates the Python stubs from `protos/`, into the checkout or into the folder given."""

import sys
from pathlib import Path

from grpc_tools import protoc

ROOT = Path(__file__).resolve().parent.parent

if __name__ == "__main__":
    out = sys.argv[1] if len(sys.argv) > 1 else ROOT
    outputs = [f"--{kind}_out={out}" for kind in ("python", "pyi", "grpc_python")]
    sys.exit(protoc.main(["protoc", f"-I{ROOT / 'protos'}", *outputs, *map(str, (ROOT / "protos").rglob("*.proto"))]))
