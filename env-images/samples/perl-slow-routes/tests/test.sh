#!/bin/sh
as-policy perl /app/report.pl < /tests/access.log | diff /tests/expected.txt - && reward=1 || reward=0
echo $reward > /logs/verifier/reward.txt
