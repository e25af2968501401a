#!/bin/sh
python3 - > /app/readings.csv <<'EOF'
import csv
import json
from datetime import datetime, timezone

readings = {}
for sensor, time, degrees in list(csv.reader(open("/data/old-logger.csv"), delimiter=";"))[1:]:
    if degrees not in ("", "-999"):
        epoch = datetime.strptime(time + "+0100", "%d.%m.%Y %H:%M%z").timestamp()
        readings[epoch, sensor.lower()] = (float(degrees.replace(",", ".")) - 32) / 1.8
for row in map(json.loads, open("/data/new-logger.jsonl")):
    if row["celsius"] != -999:
        readings[row["epoch"], row["sensor"]] = row["celsius"]
print("time,sensor,celsius")
for (epoch, sensor), celsius in sorted(readings.items()):
    print(f"{datetime.fromtimestamp(epoch, timezone.utc):%Y-%m-%dT%H:%M:%SZ},{sensor},{celsius:.1f}")
EOF
