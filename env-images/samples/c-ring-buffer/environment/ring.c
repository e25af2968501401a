#include "ring.h"

#include <string.h>

size_t ring_write(struct ring *ring, const unsigned char *from, size_t n) {
    if (n > ring->capacity) n = ring->capacity;
    memcpy(ring->bytes + (ring->start + ring->length) % ring->capacity, from, n);
    ring->length += n;
    return n;
}

size_t ring_read(struct ring *ring, unsigned char *to, size_t n) {
    if (n > ring->length) n = ring->length;
    memcpy(to, ring->bytes + ring->start, n);
    ring->start = (ring->start + n) % ring->capacity;
    ring->length -= n;
    return n;
}
