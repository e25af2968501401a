#include <stddef.h>

struct ring {
    unsigned char *bytes;
    size_t capacity, start, length;
};

/* Appends as many of the n bytes as fit, and returns how many that was. */
size_t ring_write(struct ring *ring, const unsigned char *from, size_t n);

/* Removes up to n of the oldest bytes, and returns how many that was. */
size_t ring_read(struct ring *ring, unsigned char *to, size_t n);
