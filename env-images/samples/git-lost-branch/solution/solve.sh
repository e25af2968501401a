#!/bin/sh
cd /app/repo
tip=$(git log --walk-reflogs --format=%H --grep='Announce retries' HEAD | head -n 1)
git cherry-pick "$tip~1" "$tip"
printf 'timeout = 30\nretries = 3\n' > client.conf
git add client.conf
GIT_EDITOR=true git cherry-pick --continue
