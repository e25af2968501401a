#!/bin/sh
folder='/tmp/nightly backups'
mkdir -m 777 "$folder"
day=10
for name in notes.txt -rf.tar 'old *.tar' 'a b.tar' b.tar new.tar; do
    touch -d "2020-01-$((day += 1))" "$folder/$name"
done

leaves() {
    as-policy bash /app/prune.sh "$folder" "$1" || return
    left=$(LC_ALL=C ls "$folder" | tr '\n' /)
    echo "keeping $1 left: $left"
    [ "$left" = "$2" ]
}

reward=0
leaves 5 '-rf.tar/a b.tar/b.tar/new.tar/notes.txt/old *.tar/' &&
    leaves 3 'a b.tar/b.tar/new.tar/notes.txt/' &&
    leaves 0 'notes.txt/' && reward=1
echo $reward > /logs/verifier/reward.txt
