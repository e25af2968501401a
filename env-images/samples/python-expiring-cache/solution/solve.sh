#!/bin/sh
sed -i \
    -e 's/^        return value$/        self.entries.move_to_end(key)\n&/' \
    -e 's/^        if len(self.entries) >= /        self.entries.pop(key, None)\n&/' \
    -e 's/return len(self.entries)$/return sum(end > self.clock() for _, end in self.entries.values())/' \
    /app/cache.py
