#!/bin/sh
python3 /tests/grade.py && reward=1 || reward=0
echo $reward > /logs/verifier/reward.txt
