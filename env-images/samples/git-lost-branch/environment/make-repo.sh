#!/bin/sh
set -e
git init -q repo
cd repo
git symbolic-ref HEAD refs/heads/main
git config user.name dev
git config user.email dev@localhost
commit() { git add -A && git commit -qm "$1"; }

printf 'timeout = 5\nretries = 0\n' > client.conf && commit 'Add the config'
git checkout -qb retry
sed -i 's/retries = 0/retries = 3/' client.conf && commit 'Retry three times'
echo 'Failed requests are retried.' > NEWS && commit 'Announce retries'
git checkout -q main
sed -i 's/timeout = 5/timeout = 30/' client.conf && commit 'Wait longer'
git branch -qD retry
