#!/bin/sh
cat > /app/prune.sh <<'EOF'
#!/bin/bash
cd -- "$1" || exit
find . -maxdepth 1 -type f -name '*.tar' -printf '%T@ %p\0' |
    sort -znr | tail -zn "+$(($2 + 1))" | cut -zd' ' -f2- | xargs -0r rm
EOF
