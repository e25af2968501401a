"""Runs the query on generated books, and works out the same answer without SQL."""

import random
import sqlite3
from collections import Counter
from pathlib import Path

for seed in range(20):
    pick = random.Random(seed)
    names = [f"shop {pick.randrange(9)}" for _ in range(12)]
    books, owed = sqlite3.connect(":memory:"), Counter()
    books.executescript(Path("/app/schema.sql").read_text())
    books.executemany("INSERT INTO customers VALUES (?, ?)", enumerate(names))
    for invoice in range(30):
        customer, cents = pick.randrange(12), 100 * pick.randint(1, 4)
        voided_on = pick.choice([None, None, None, "2020-01-01"])
        payments = [100] * pick.randint(0, cents // 100)
        books.execute("INSERT INTO invoices VALUES (?, ?, ?, ?)", (invoice, customer, cents, voided_on))
        books.executemany("INSERT INTO payments VALUES (?, ?)", [(invoice, p) for p in payments])
        owed[customer] += 0 if voided_on else cents - sum(payments)
    expected = [(names[customer], cents) for customer, cents in owed.items() if cents]
    expected.sort(key=lambda row: (-row[1], row[0]))
    got = books.execute(Path("/app/owed.sql").read_text()).fetchall()
    assert got == expected, f"expected {expected}, got {got}"
