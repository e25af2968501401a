#!/bin/sh
cd /app
chmod 777 .
touch -d 2020-01-01 ./*
compiled() { find . -name '*.o' -newermt 2020-01-03 | sort | tr -d '\n'; }
# Dates what has been built, so that anything built next stands out.
settle() { find . -user nobody -exec touch -d 2020-01-02 {} +; }

reward=0
as-policy make && [ "$(as-policy ./price)" = 1200 ] &&
    settle && as-policy make && [ -z "$(compiled)" ] &&
    sed -i s/20/7/ rates.h &&
    as-policy make && [ "$(compiled) $(as-policy ./price)" = './tax.o 1070' ] && reward=1
echo $reward > /logs/verifier/reward.txt
