#!/bin/sh
python3 - <<'EOF'
from pathlib import Path

source = Path("/app/server.py").read_text()
start, end = source.index("    def do_GET"), source.index("    def answer")
methods = """\
    answers = {}

    def do_GET(self):
        self.answer(200 if self.path in counts else 404, counts[self.path])

    def do_POST(self):
        key = self.headers["Idempotency-Key"]
        if key is None or key not in self.answers:
            counts[self.path] += 1
            self.answers[key] = counts[self.path]
        self.answer(200, self.answers[key])

"""
Path("/tmp/server.py").write_text(source[:start] + methods + source[end:])
EOF
cp /tmp/server.py /app/server.py
python3 /app/server.py > /tmp/server.log 2>&1 &
until python3 -c 'import socket; socket.create_connection(("127.0.0.1", 8000))' 2>/dev/null; do
    sleep 0.1
done
