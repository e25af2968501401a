#!/bin/sh
cat > /app/ring.c <<'EOF'
#include "ring.h"

size_t ring_write(struct ring *ring, const unsigned char *from, size_t n) {
    size_t done = 0;
    while (done < n && ring->length < ring->capacity)
        ring->bytes[(ring->start + ring->length++) % ring->capacity] = from[done++];
    return done;
}

size_t ring_read(struct ring *ring, unsigned char *to, size_t n) {
    size_t done = 0;
    for (; done < n && ring->length > 0; ring->length--) {
        to[done++] = ring->bytes[ring->start];
        ring->start = (ring->start + 1) % ring->capacity;
    }
    return done;
}
EOF
