"""Regenerates python-client/rollfarm/v1 from proto/rollfarm/v1. With --check, only compares.

protoc's own modules refuse any protobuf runtime older than protoc, and a trainer's environment
pins whichever it likes. So the modules are written here, on the part of the runtime that has
been the same since 4.21.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = "rollfarm/v1"
BYTES_PER_LINE = 64

MODULE = """\
# Generated from {source} by scripts/generate_python.py. Do not edit.
from google.protobuf import descriptor_pool as _descriptor_pool
from google.protobuf.internal import builder as _builder
{imports}
DESCRIPTOR = _descriptor_pool.Default().AddSerializedFile(
{descriptor})
_builder.BuildMessageAndEnumDescriptors(DESCRIPTOR, globals())
_builder.BuildTopDescriptorsAndMessages(DESCRIPTOR, __name__, globals())
"""


def module_name(source: str) -> str:
    return source.removesuffix(".proto").replace("/", ".") + "_pb2"


def module_text(file: FileDescriptorProto) -> str:
    data = file.SerializeToString(deterministic=True)
    lines = (data[at : at + BYTES_PER_LINE] for at in range(0, len(data), BYTES_PER_LINE))
    return MODULE.format(
        source=file.name,
        imports="".join(f"import {module_name(source)}\n" for source in file.dependency),
        descriptor="".join(f"    {line!r}\n" for line in lines),
    )


def generate() -> dict[str, str]:
    sources = sorted(f"{PACKAGE}/{path.name}" for path in ROOT.glob(f"proto/{PACKAGE}/*.proto"))
    with tempfile.TemporaryDirectory() as folder:
        outputs = [f"--pyi_out={folder}", f"--descriptor_set_out={folder}/set"]
        protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", *outputs, *sources]
        subprocess.run(protoc, cwd=ROOT / "proto", check=True)
        texts = {path.name: path.read_text() for path in Path(folder, PACKAGE).iterdir()}
        for file in FileDescriptorSet.FromString(Path(folder, "set").read_bytes()).file:
            texts[f"{Path(file.name).stem}_pb2.py"] = module_text(file)
    return texts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if a file is out of date")
    check = parser.parse_args().check
    for name, text in generate().items():
        path = ROOT / "python-client" / PACKAGE / name
        if not check:
            path.write_text(text)
        elif not path.exists() or path.read_text() != text:
            sys.exit(f"{path} does not match its .proto file; run scripts/generate_python.py")


if __name__ == "__main__":
    main()
