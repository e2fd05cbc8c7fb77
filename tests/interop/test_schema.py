"""Our definition of the Open Inference Protocol, beside other people's."""

import sys

import pytest
from google.protobuf.descriptor_pb2 import DescriptorProto
from tensorwire.protos import inference_pb2 as ours

from .tools import run, tool

theirs = pytest.importorskip("tritonclient.grpc.service_pb2")

# Our top-level messages that stand for some of theirs under another name.
ALIASES = {
    "Verdict": ["ServerLiveResponse", "ServerReadyResponse", "ModelReadyResponse"],
    "ModelName": ["ModelReadyRequest", "ModelMetadataRequest", "ModelConfigRequest"],
}


def form(field):
    message = DescriptorProto()
    field.containing_type.CopyToProto(message)
    return field.type, message.field[field.index].label, field.containing_oneof is None


def compare(mine, other, seen):
    seen.add(mine.name)
    for field in mine.fields:
        twin = other.fields_by_number[field.number]
        assert form(field) == form(twin), field.full_name
        assert field.name == twin.name or mine.name == "Verdict"
        if field.message_type is not None:
            compare(field.message_type, twin.message_type, seen)
        if field.enum_type is not None:
            names = {value.number: value.name for value in twin.enum_type.values}
            names |= {0: "TYPE_UNSPECIFIED", 13: "TYPE_BYTES"}  # Their INVALID and STRING.
            assert {v.number: v.name.removeprefix("DATA_") for v in field.enum_type.values} == names


def test_every_field_has_the_number_and_type_of_tritonclients():
    seen, messages = set(), ours.DESCRIPTOR.message_types_by_name
    for name, mine in messages.items():
        for alias in ALIASES.get(name, [name]):
            if hasattr(theirs, alias):
                compare(mine, getattr(theirs, alias).DESCRIPTOR, seen)
    assert seen >= set(messages)


@pytest.mark.parametrize("other", ["tritonclient", "kserve"])
@pytest.mark.parametrize("order", [1, -1])
def test_importing_beside_another_definition_works(other, order):
    if other == "kserve":  # Only its generated module: the rest needs dozens of packages.
        path = tool(".venv-kserve/lib/*/site-packages/kserve/protocol/grpc/*predict_v2_pb2.py")
        load = f"import runpy; runpy.run_path({str(path)!r})"
    else:
        load = "import tritonclient.grpc"
    steps = [load, "import tensorwire; tensorwire.Server('127.0.0.1:0').start().stop()"][::order]
    find = (
        "from google.protobuf import descriptor_pool as d; find = d.Default().FindMessageTypeByName"
    )
    both = "[find(p + '.ModelInferRequest') for p in ('inference', 'tensorwire.inference.v1')]"
    run(sys.executable, "-c", "\n".join([*steps, find, both]))
