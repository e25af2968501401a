from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Task(_message.Message):
    __slots__ = ("id", "instruction", "image", "build", "workdir", "user", "env", "files", "setup", "limits", "network", "mounts", "verifier", "solution", "answer_path")
    class EnvEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    INSTRUCTION_FIELD_NUMBER: _ClassVar[int]
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    BUILD_FIELD_NUMBER: _ClassVar[int]
    WORKDIR_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    ENV_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    SETUP_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    NETWORK_FIELD_NUMBER: _ClassVar[int]
    MOUNTS_FIELD_NUMBER: _ClassVar[int]
    VERIFIER_FIELD_NUMBER: _ClassVar[int]
    SOLUTION_FIELD_NUMBER: _ClassVar[int]
    ANSWER_PATH_FIELD_NUMBER: _ClassVar[int]
    id: str
    instruction: str
    image: str
    build: ImageBuild
    workdir: str
    user: str
    env: _containers.ScalarMap[str, str]
    files: _containers.RepeatedCompositeFieldContainer[File]
    setup: str
    limits: Limits
    network: Network
    mounts: _containers.RepeatedCompositeFieldContainer[Mount]
    verifier: Verifier
    solution: Solution
    answer_path: str
    def __init__(self, id: _Optional[str] = ..., instruction: _Optional[str] = ..., image: _Optional[str] = ..., build: _Optional[_Union[ImageBuild, _Mapping]] = ..., workdir: _Optional[str] = ..., user: _Optional[str] = ..., env: _Optional[_Mapping[str, str]] = ..., files: _Optional[_Iterable[_Union[File, _Mapping]]] = ..., setup: _Optional[str] = ..., limits: _Optional[_Union[Limits, _Mapping]] = ..., network: _Optional[_Union[Network, _Mapping]] = ..., mounts: _Optional[_Iterable[_Union[Mount, _Mapping]]] = ..., verifier: _Optional[_Union[Verifier, _Mapping]] = ..., solution: _Optional[_Union[Solution, _Mapping]] = ..., answer_path: _Optional[str] = ...) -> None: ...

class File(_message.Message):
    __slots__ = ("path", "content", "link_target", "folder", "mode")
    PATH_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    LINK_TARGET_FIELD_NUMBER: _ClassVar[int]
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    path: str
    content: bytes
    link_target: str
    folder: bool
    mode: int
    def __init__(self, path: _Optional[str] = ..., content: _Optional[bytes] = ..., link_target: _Optional[str] = ..., folder: _Optional[bool] = ..., mode: _Optional[int] = ...) -> None: ...

class ImageBuild(_message.Message):
    __slots__ = ("context", "dockerfile", "timeout_seconds")
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    DOCKERFILE_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    context: _containers.RepeatedCompositeFieldContainer[File]
    dockerfile: str
    timeout_seconds: float
    def __init__(self, context: _Optional[_Iterable[_Union[File, _Mapping]]] = ..., dockerfile: _Optional[str] = ..., timeout_seconds: _Optional[float] = ...) -> None: ...

class Limits(_message.Message):
    __slots__ = ("memory_bytes", "pids", "disk_bytes", "cpus", "time_seconds", "steps", "output_bytes")
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    PIDS_FIELD_NUMBER: _ClassVar[int]
    DISK_BYTES_FIELD_NUMBER: _ClassVar[int]
    CPUS_FIELD_NUMBER: _ClassVar[int]
    TIME_SECONDS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_BYTES_FIELD_NUMBER: _ClassVar[int]
    memory_bytes: int
    pids: int
    disk_bytes: int
    cpus: float
    time_seconds: float
    steps: int
    output_bytes: int
    def __init__(self, memory_bytes: _Optional[int] = ..., pids: _Optional[int] = ..., disk_bytes: _Optional[int] = ..., cpus: _Optional[float] = ..., time_seconds: _Optional[float] = ..., steps: _Optional[int] = ..., output_bytes: _Optional[int] = ...) -> None: ...

class Network(_message.Message):
    __slots__ = ("mode", "allowed_hosts")
    class Mode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        MODE_UNSPECIFIED: _ClassVar[Network.Mode]
        MODE_ALLOW_LIST: _ClassVar[Network.Mode]
        MODE_PUBLIC: _ClassVar[Network.Mode]
    MODE_UNSPECIFIED: Network.Mode
    MODE_ALLOW_LIST: Network.Mode
    MODE_PUBLIC: Network.Mode
    MODE_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_HOSTS_FIELD_NUMBER: _ClassVar[int]
    mode: Network.Mode
    allowed_hosts: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, mode: _Optional[_Union[Network.Mode, str]] = ..., allowed_hosts: _Optional[_Iterable[str]] = ...) -> None: ...

class Mount(_message.Message):
    __slots__ = ("name", "path")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    name: str
    path: str
    def __init__(self, name: _Optional[str] = ..., path: _Optional[str] = ...) -> None: ...

class Verifier(_message.Message):
    __slots__ = ("command", "python", "cases", "files", "timeout_seconds", "artifacts", "failure_reward", "mask_failure", "runtime", "image", "build", "user", "env", "keep_services", "policy_user")
    class EnvEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    PYTHON_FIELD_NUMBER: _ClassVar[int]
    CASES_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    ARTIFACTS_FIELD_NUMBER: _ClassVar[int]
    FAILURE_REWARD_FIELD_NUMBER: _ClassVar[int]
    MASK_FAILURE_FIELD_NUMBER: _ClassVar[int]
    RUNTIME_FIELD_NUMBER: _ClassVar[int]
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    BUILD_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    ENV_FIELD_NUMBER: _ClassVar[int]
    KEEP_SERVICES_FIELD_NUMBER: _ClassVar[int]
    POLICY_USER_FIELD_NUMBER: _ClassVar[int]
    command: CommandCheck
    python: PythonCheck
    cases: CasesCheck
    files: _containers.RepeatedCompositeFieldContainer[File]
    timeout_seconds: float
    artifacts: _containers.RepeatedScalarFieldContainer[str]
    failure_reward: float
    mask_failure: bool
    runtime: str
    image: str
    build: ImageBuild
    user: str
    env: _containers.ScalarMap[str, str]
    keep_services: bool
    policy_user: str
    def __init__(self, command: _Optional[_Union[CommandCheck, _Mapping]] = ..., python: _Optional[_Union[PythonCheck, _Mapping]] = ..., cases: _Optional[_Union[CasesCheck, _Mapping]] = ..., files: _Optional[_Iterable[_Union[File, _Mapping]]] = ..., timeout_seconds: _Optional[float] = ..., artifacts: _Optional[_Iterable[str]] = ..., failure_reward: _Optional[float] = ..., mask_failure: _Optional[bool] = ..., runtime: _Optional[str] = ..., image: _Optional[str] = ..., build: _Optional[_Union[ImageBuild, _Mapping]] = ..., user: _Optional[str] = ..., env: _Optional[_Mapping[str, str]] = ..., keep_services: _Optional[bool] = ..., policy_user: _Optional[str] = ...) -> None: ...

class CommandCheck(_message.Message):
    __slots__ = ("command", "reward")
    class Reward(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        REWARD_UNSPECIFIED: _ClassVar[CommandCheck.Reward]
        REWARD_FILE: _ClassVar[CommandCheck.Reward]
    REWARD_UNSPECIFIED: CommandCheck.Reward
    REWARD_FILE: CommandCheck.Reward
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    REWARD_FIELD_NUMBER: _ClassVar[int]
    command: str
    reward: CommandCheck.Reward
    def __init__(self, command: _Optional[str] = ..., reward: _Optional[_Union[CommandCheck.Reward, str]] = ...) -> None: ...

class PythonCheck(_message.Message):
    __slots__ = ("prefix", "tests", "entry_point")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    TESTS_FIELD_NUMBER: _ClassVar[int]
    ENTRY_POINT_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    tests: str
    entry_point: str
    def __init__(self, prefix: _Optional[str] = ..., tests: _Optional[str] = ..., entry_point: _Optional[str] = ...) -> None: ...

class CasesCheck(_message.Message):
    __slots__ = ("cases", "argv")
    class Case(_message.Message):
        __slots__ = ("stdin", "expected_stdout")
        STDIN_FIELD_NUMBER: _ClassVar[int]
        EXPECTED_STDOUT_FIELD_NUMBER: _ClassVar[int]
        stdin: bytes
        expected_stdout: bytes
        def __init__(self, stdin: _Optional[bytes] = ..., expected_stdout: _Optional[bytes] = ...) -> None: ...
    CASES_FIELD_NUMBER: _ClassVar[int]
    ARGV_FIELD_NUMBER: _ClassVar[int]
    cases: _containers.RepeatedCompositeFieldContainer[CasesCheck.Case]
    argv: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, cases: _Optional[_Iterable[_Union[CasesCheck.Case, _Mapping]]] = ..., argv: _Optional[_Iterable[str]] = ...) -> None: ...

class Solution(_message.Message):
    __slots__ = ("answer", "files", "command", "env")
    class EnvEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    ENV_FIELD_NUMBER: _ClassVar[int]
    answer: str
    files: _containers.RepeatedCompositeFieldContainer[File]
    command: str
    env: _containers.ScalarMap[str, str]
    def __init__(self, answer: _Optional[str] = ..., files: _Optional[_Iterable[_Union[File, _Mapping]]] = ..., command: _Optional[str] = ..., env: _Optional[_Mapping[str, str]] = ...) -> None: ...
