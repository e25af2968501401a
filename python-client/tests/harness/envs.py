"""Gymnasium environments that no sandbox has installed."""

import os
import pathlib
import random
import time

import gymnasium
import numpy as np
from gymnasium import spaces

ARRAYS = spaces.Dict(
    [
        ("z", spaces.Box(-1, 1, (2, 3), np.float64)),
        ("pair", spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary([2, 2])])),
        ("deep", spaces.Dict(grid=spaces.MultiDiscrete([3, 4], np.int32, start=[1, 2]))),
        ("half", spaces.Box(0, 1, (), np.float16)),
    ]
)
EVERYTHING = spaces.Dict(
    arrays=ARRAYS,
    text=spaces.Text(40, charset="ab\0é\ud800"),
    sequence=spaces.Sequence(spaces.Discrete(4)),
    stacked=spaces.Sequence(spaces.Box(0, 1, (2,)), stack=True),
    graph=spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(2)),
    either=spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (1,))]),
)


class Echo(gymnasium.Env):
    """Shows its action, and ends at random."""

    def __init__(self, space=EVERYTHING):
        self.observation_space = self.action_space = space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        return self.observation_space.sample(), dict(options or {})

    def step(self, action):
        luck = self.np_random.random()
        info = {"luck": np.float32(luck), "deep": {"pair": np.arange(2)}} if luck > 0.1 else {}
        return action, luck, luck < 0.2, luck > 0.8, info


class Counter(gymnasium.Env):
    """Counts in one array and one dict that it reuses. Each action but 0 does some mischief."""

    FINISH, RAISE, EXIT, WAIT, PRINT, NAN, TRAP, HOG = range(1, 9)
    observation_space = spaces.Box(0, np.inf, (1,))
    action_space = spaces.Discrete(9)

    def __init__(self):
        self.count, self.info = np.zeros(1, np.float32), {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count[0] = self.info["count"] = 0
        return self.count, self.info

    def step(self, action):
        self.count += 1
        self.info["count"] += 1
        if action == self.RAISE:
            raise KeyError("as asked\x1b[2J")
        if action == self.EXIT:
            os.write(2, b"last words")
            os._exit(3)
        while action == self.WAIT and not os.path.exists("/tmp/go"):
            time.sleep(0.01)
        if action == self.PRINT:
            print("noise")
        if action == self.TRAP:
            self.info["trap"] = Trap(self.path)
        if action == self.HOG:
            self.hoard = [b"x" * (1 << 20) for _ in range(1000)]
        reward = float("nan") if action == self.NAN else 0.5
        return self.count, reward, action in (self.FINISH, self.NAN), False, self.info

    def luck(self):
        return random.random(), np.random.random(), self.np_random.random()

    def sees(self, path):
        return os.path.exists(path)


class Trap:
    """Makes a file wherever it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (pathlib.Path(self.path),)


class Camera(gymnasium.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 1}  # noqa: RUF012
    observation_space = spaces.Box(0, 255, (400, 400, 3), np.uint8)
    action_space = spaces.Discrete(256)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        return self.step(0)[0], {}

    def step(self, action):
        self.frame = np.full(self.observation_space.shape, action, np.uint8)
        return self.frame, 0, False, False, {}

    def render(self):
        return self.frame


class Gate(gymnasium.Env):
    """Action 1 waits until any environment in the sandbox has been given action 2."""

    observation_space = action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        if action == 2:
            pathlib.Path("/tmp/go").touch()
        while action == 1 and not os.path.exists("/tmp/go"):
            time.sleep(0.01)
        return action, 0, False, False, {}
