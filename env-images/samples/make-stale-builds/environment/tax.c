#include "tax.h"

#include "rates.h"

int with_tax(int cents) { return cents + cents * PERCENT / 100; }
