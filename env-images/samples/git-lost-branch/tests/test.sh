#!/bin/sh
# A repository's config can name programs to run, so only its objects and refs are artifacts.
cd /app/repo
{ git log --format=%s main && git show main:client.conf main:NEWS; } |
    diff /tests/expected.txt - && reward=1 || reward=0
echo $reward > /logs/verifier/reward.txt
