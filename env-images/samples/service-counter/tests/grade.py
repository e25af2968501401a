from http.client import HTTPConnection
from uuid import uuid4


def ask(method, name, key=None):
    connection = HTTPConnection("127.0.0.1", 8000, timeout=30)
    connection.request(method, f"/{name}", headers={"Idempotency-Key": str(key)} if key else {})
    response = connection.getresponse()
    return int(response.read()) if response.status == 200 else -response.status


name, key = uuid4(), uuid4()
assert ask("GET", name) == -404
assert [ask("POST", name, each) for each in (None, key, None, key)] == [1, 2, 3, 2]
assert ask("GET", name) == 3
