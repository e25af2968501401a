#!/bin/sh
diff --strip-trailing-cr /tests/expected.csv /app/readings.csv && reward=1 || reward=0
echo $reward > /logs/verifier/reward.txt
