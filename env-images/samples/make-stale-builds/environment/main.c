#include <stdio.h>

#include "tax.h"

int main(void) { printf("%d\n", with_tax(1000)); }
