/* Writes each argument that is a word, and reads for each that is a number. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ring.h"

int main(int argc, char **argv) {
    static unsigned char storage[64], out[64];
    struct ring ring = {storage, 8, 0, 0};
    for (int i = 1; i < argc; i++) {
        if (atoi(argv[i]))
            printf("%.*s,", (int)ring_read(&ring, out, atoi(argv[i])), out);
        else
            printf("%zu,", ring_write(&ring, (unsigned char *)argv[i], strlen(argv[i])));
    }
    return storage[8] != 0;
}
