"""Drives the cache in a process of its own, and judges only what that prints."""

import json
import subprocess
import sys

START = "from cache import Cache; now = 0; c = Cache(2, 10, lambda: now); c.put('a', 1); c.put('b', 2)"
SCENES = {
    "recency": ("c.get('a'); c.put('c', 3); print(c.get('a'), c.get('b'), c.get('c'))", "1 None 3"),
    "overwrite": ("c.put('b', 5); print(c.get('a'), c.get('b'))", "1 5"),
    "length": ("now = 5; c.put('a', 7); now = 12; print(len(c), c.get('a'), c.get('b'))", "1 7 None"),
}

parts = {}
for name, (scene, expected) in SCENES.items():
    argv = ["as-policy", "python3", "-c", f"{START}; {scene}"]
    printed = subprocess.run(argv, stdout=subprocess.PIPE, text=True).stdout.strip()
    print(f"{name}: {printed}", file=sys.stderr)
    parts[name] = int(printed == expected)
print(json.dumps(parts))
