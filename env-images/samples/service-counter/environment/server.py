from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer

counts = Counter()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, counts[self.path])

    def do_POST(self):
        counts[self.path] += 1
        self.answer(200, counts[self.path])

    def answer(self, status, count):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(str(count).encode())


HTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
