#define PERCENT 20
