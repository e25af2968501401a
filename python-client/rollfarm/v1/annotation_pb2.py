# Generated from rollfarm/v1/annotation.proto by scripts/generate_python.py. Do not edit.
from google.protobuf import descriptor_pool as _descriptor_pool
from google.protobuf.internal import builder as _builder

DESCRIPTOR = _descriptor_pool.Default().AddSerializedFile(
    b'\n\x1crollfarm/v1/annotation.proto\x12\x0brollfarm.v1"\xdb\x01\n\nAnnotation\x124\n\x08me'
    b'ssages\x18\x01 \x03(\x0b2\x18.rollfarm.v1.ChatMessageR\x08messages\x12\x1b\n\ttoken_ids\x18\x02 '
    b'\x03(\rR\x08tokenIds\x12\x1a\n\x08logprobs\x18\x03 \x03(\x02R\x08logprobs\x12\x1b\n\tloss_mask\x18\x04 \x03(\x08R\x08lo'
    b'ssMask\x12%\n\x0epolicy_version\x18\x05 \x01(\tR\rpolicyVersion\x12\x1a\n\x08metadata\x18\x06 \x01(\tR'
    b'\x08metadata"\x94\x02\n\x0bChatMessage\x12\x12\n\x04role\x18\x01 \x01(\tR\x04role\x12\x1d\n\x07content\x18\x02 \x01(\tH\x00'
    b'R\x07content\x88\x01\x01\x12@\n\ntool_calls\x18\x03 \x03(\x0b2!.rollfarm.v1.ChatMessage.ToolC'
    b'allR\ttoolCalls\x12 \n\x0ctool_call_id\x18\x04 \x01(\tR\ntoolCallId\x12\x14\n\x05extra\x18\x05 \x01(\tR'
    b'\x05extra\x1aL\n\x08ToolCall\x12\x0e\n\x02id\x18\x01 \x01(\tR\x02id\x12\x12\n\x04name\x18\x02 \x01(\tR\x04name\x12\x1c\n\targume'
    b'nts\x18\x03 \x01(\tR\targumentsB\n\n\x08_contentb\x06proto3'
)
_builder.BuildMessageAndEnumDescriptors(DESCRIPTOR, globals())
_builder.BuildTopDescriptorsAndMessages(DESCRIPTOR, __name__, globals())
