# Generated from rollfarm/v1/farm.proto by scripts/generate_python.py. Do not edit.
from google.protobuf import descriptor_pool as _descriptor_pool
from google.protobuf.internal import builder as _builder
import rollfarm.v1.episode_pb2
import rollfarm.v1.task_pb2

DESCRIPTOR = _descriptor_pool.Default().AddSerializedFile(
    b'\n\x16rollfarm/v1/farm.proto\x12\x0brollfarm.v1\x1a\x19rollfarm/v1/episode.proto'
    b'\x1a\x16rollfarm/v1/task.proto"\x11\n\x0fDescribeRequest"\x81\x02\n\x10DescribeResponse'
    b"\x12\x18\n\x07version\x18\x01 \x01(\tR\x07version\x12\x1a\n\x08runtimes\x18\x02 \x03(\tR\x08runtimes\x12'\n\x0fdefaul"
    b't_runtime\x18\x03 \x01(\tR\x0edefaultRuntime\x12#\n\rdefault_image\x18\x04 \x01(\tR\x0cdefaultI'
    b'mage\x12\x18\n\x07records\x18\x05 \x01(\tR\x07records\x12#\n\rlease_seconds\x18\x06 \x01(\x01R\x0cleaseSeco'
    b'nds\x12*\n\x11max_message_bytes\x18\x07 \x01(\x04R\x0fmaxMessageBytes"\xb2\x01\n\x0eEpisodeOptio'
    b'ns\x12\x10\n\x03run\x18\x01 \x01(\tR\x03run\x12\x18\n\x07runtime\x18\x02 \x01(\tR\x07runtime\x12\x1c\n\tuntrusted\x18\x03 \x01('
    b'\x08R\tuntrusted\x12\x17\n\x04seed\x18\x04 \x01(\x03H\x00R\x04seed\x88\x01\x01\x12\x1a\n\x08metadata\x18\x05 \x01(\tR\x08metadat'
    b'a\x12\x18\n\x07attempt\x18\x06 \x01(\rR\x07attemptB\x07\n\x05_seed"\xc0\x01\n\x12OpenEpisodeRequest\x12\x1d\n\nr'
    b"equest_id\x18\x01 \x01(\tR\trequestId\x12'\n\x04task\x18\x02 \x01(\x0b2\x11.rollfarm.v1.TaskH\x00R\x04t"
    b'ask\x12!\n\x0bsnapshot_id\x18\x03 \x01(\tH\x00R\nsnapshotId\x125\n\x07options\x18\x04 \x01(\x0b2\x1b.rollfa'
    b'rm.v1.EpisodeOptionsR\x07optionsB\x08\n\x06source"~\n\x13OpenEpisodeResponse\x12\x1d'
    b'\n\nepisode_id\x18\x01 \x01(\tR\tepisodeId\x12\x18\n\x07runtime\x18\x02 \x01(\tR\x07runtime\x12.\n\x07outco'
    b'me\x18\x03 \x01(\x0b2\x14.rollfarm.v1.OutcomeR\x07outcome"\x8e\x01\n\x0bStepRequest\x12\x1d\n\nreque'
    b'st_id\x18\x01 \x01(\tR\trequestId\x12\x1d\n\nepisode_id\x18\x02 \x01(\tR\tepisodeId\x12+\n\x06action\x18'
    b'\x03 \x01(\x0b2\x13.rollfarm.v1.ActionR\x06action\x12\x14\n\x05input\x18\x04 \x01(\x0cR\x05input"\xaf\x01\n\x0cSte'
    b'pResponse\x12<\n\x0bobservation\x18\x01 \x01(\x0b2\x18.rollfarm.v1.ObservationH\x00R\x0bobse'
    b'rvation\x12%\n\rlimit_reached\x18\x02 \x01(\tH\x00R\x0climitReached\x120\n\x07outcome\x18\x03 \x01(\x0b2'
    b'\x14.rollfarm.v1.OutcomeH\x00R\x07outcomeB\x08\n\x06result"e\n\x11StreamStepRequest\x12'
    b'0\n\x05start\x18\x01 \x01(\x0b2\x18.rollfarm.v1.StepRequestH\x00R\x05start\x12\x16\n\x05input\x18\x02 \x01(\x0c'
    b'H\x00R\x05inputB\x06\n\x04part"\x7f\n\x12StreamStepResponse\x12\x18\n\x06stdout\x18\x01 \x01(\x0cH\x00R\x06stdou'
    b't\x12\x18\n\x06stderr\x18\x02 \x01(\x0cH\x00R\x06stderr\x12-\n\x03end\x18\x03 \x01(\x0b2\x19.rollfarm.v1.StepRespo'
    b'nseH\x00R\x03endB\x06\n\x04part"a\n\x0bForkRequest\x12\x1d\n\nrequest_id\x18\x01 \x01(\tR\trequestId'
    b'\x12\x1d\n\nepisode_id\x18\x02 \x01(\tR\tepisodeId\x12\x14\n\x05count\x18\x03 \x01(\rR\x05count"}\n\x0cForkRes'
    b'ponse\x125\n\x08snapshot\x18\x01 \x01(\x0b2\x19.rollfarm.v1.StepResponseR\x08snapshot\x126\n\x05'
    b'forks\x18\x02 \x03(\x0b2 .rollfarm.v1.OpenEpisodeResponseR\x05forks"\xa5\x01\n\x0eForward'
    b'Request\x129\n\x05start\x18\x01 \x01(\x0b2!.rollfarm.v1.ForwardRequest.StartH\x00R\x05sta'
    b'rt\x12\x14\n\x04data\x18\x02 \x01(\x0cH\x00R\x04data\x1a:\n\x05Start\x12\x1d\n\nepisode_id\x18\x01 \x01(\tR\tepisodeId'
    b'\x12\x12\n\x04port\x18\x02 \x01(\rR\x04portB\x06\n\x04part"%\n\x0fForwardResponse\x12\x12\n\x04data\x18\x01 \x01(\x0cR\x04d'
    b'ata".\n\rVerifyRequest\x12\x1d\n\nepisode_id\x18\x01 \x01(\tR\tepisodeId"@\n\x0eVerifyRes'
    b'ponse\x12.\n\x07outcome\x18\x01 \x01(\x0b2\x14.rollfarm.v1.OutcomeR\x07outcome"L\n\x13CloseEp'
    b'isodeRequest\x12\x1d\n\nepisode_id\x18\x01 \x01(\tR\tepisodeId\x12\x16\n\x06cancel\x18\x02 \x01(\x08R\x06can'
    b'cel"F\n\x14CloseEpisodeResponse\x12.\n\x07outcome\x18\x01 \x01(\x0b2\x14.rollfarm.v1.Outco'
    b'meR\x07outcome"\xb3\x01\n\x0cGradeRequest\x12\x1d\n\nrequest_id\x18\x01 \x01(\tR\trequestId\x12%\n\x04t'
    b'ask\x18\x02 \x01(\x0b2\x11.rollfarm.v1.TaskR\x04task\x12\x1b\n\x06answer\x18\x03 \x01(\x0cH\x00R\x06answer\x88\x01\x01\x12'
    b'5\n\x07options\x18\x04 \x01(\x0b2\x1b.rollfarm.v1.EpisodeOptionsR\x07optionsB\t\n\x07_answe'
    b'r"^\n\rGradeResponse\x12\x1d\n\nrequest_id\x18\x01 \x01(\tR\trequestId\x12.\n\x07outcome\x18\x02 \x01'
    b'(\x0b2\x14.rollfarm.v1.OutcomeR\x07outcome"5\n\x12RenewLeasesRequest\x12\x1f\n\x0bepiso'
    b'de_ids\x18\x01 \x03(\tR\nepisodeIds"A\n\x13RenewLeasesResponse\x12*\n\x11ended_episode'
    b'_ids\x18\x01 \x03(\tR\x0fendedEpisodeIds"\x0e\n\x0cFlushRequest"\x0f\n\rFlushResponse2\xa6\x06\n'
    b'\x04Farm\x12G\n\x08Describe\x12\x1c.rollfarm.v1.DescribeRequest\x1a\x1d.rollfarm.v1.De'
    b'scribeResponse\x12P\n\x0bOpenEpisode\x12\x1f.rollfarm.v1.OpenEpisodeRequest\x1a '
    b'.rollfarm.v1.OpenEpisodeResponse\x12;\n\x04Step\x12\x18.rollfarm.v1.StepReque'
    b'st\x1a\x19.rollfarm.v1.StepResponse\x12Q\n\nStreamStep\x12\x1e.rollfarm.v1.Stream'
    b'StepRequest\x1a\x1f.rollfarm.v1.StreamStepResponse(\x010\x01\x12;\n\x04Fork\x12\x18.rollf'
    b'arm.v1.ForkRequest\x1a\x19.rollfarm.v1.ForkResponse\x12H\n\x07Forward\x12\x1b.rollf'
    b'arm.v1.ForwardRequest\x1a\x1c.rollfarm.v1.ForwardResponse(\x010\x01\x12A\n\x06Verif'
    b'y\x12\x1a.rollfarm.v1.VerifyRequest\x1a\x1b.rollfarm.v1.VerifyResponse\x12S\n\x0cCl'
    b'oseEpisode\x12 .rollfarm.v1.CloseEpisodeRequest\x1a!.rollfarm.v1.Close'
    b'EpisodeResponse\x12B\n\x05Grade\x12\x19.rollfarm.v1.GradeRequest\x1a\x1a.rollfarm.v'
    b'1.GradeResponse(\x010\x01\x12P\n\x0bRenewLeases\x12\x1f.rollfarm.v1.RenewLeasesRequ'
    b'est\x1a .rollfarm.v1.RenewLeasesResponse\x12>\n\x05Flush\x12\x19.rollfarm.v1.Flu'
    b'shRequest\x1a\x1a.rollfarm.v1.FlushResponseb\x06proto3'
)
_builder.BuildMessageAndEnumDescriptors(DESCRIPTOR, globals())
_builder.BuildTopDescriptorsAndMessages(DESCRIPTOR, __name__, globals())
