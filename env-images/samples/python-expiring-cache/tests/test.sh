#!/bin/sh
python3 /tests/grade.py > /logs/verifier/reward.json
