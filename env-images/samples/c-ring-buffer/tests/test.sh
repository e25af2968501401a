#!/bin/sh
expect() {
    expected=$1
    shift
    got=$(as-policy /tmp/driver "$@") && [ "$got" = "$expected" ] && return
    echo "$*: expected $expected got $got"
    return 1
}

echo 0 > /logs/verifier/reward.txt
as-policy cc -I/app -o /tmp/driver /app/ring.c -x c - < /tests/driver.c &&
    expect '3,abc,,' abc 5 1 &&
    expect '6,2,0,abcdefgh,' abcdef ghij k 9 &&
    expect '6,abcde,7,fgh,ijklm,' abcdef 5 ghijklmn 3 9 &&
    echo 1 > /logs/verifier/reward.txt
