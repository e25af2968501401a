import time
from collections import OrderedDict


class Cache:
    def __init__(self, capacity, ttl, clock=time.monotonic):
        self.capacity, self.ttl, self.clock = capacity, ttl, clock
        self.entries = OrderedDict()

    def get(self, key, default=None):
        value, deadline = self.entries.get(key, (default, None))
        if deadline is None or deadline <= self.clock():
            return default
        return value

    def put(self, key, value):
        if len(self.entries) >= self.capacity:
            self.entries.popitem(last=False)
        self.entries[key] = (value, self.clock() + self.ttl)

    def __len__(self):
        return len(self.entries)
