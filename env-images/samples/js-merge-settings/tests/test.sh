#!/bin/sh
as-policy node -e "$(cat /tests/probe.js)" | diff /tests/expected.txt - && reward=1 || reward=0
echo $reward > /logs/verifier/reward.txt
