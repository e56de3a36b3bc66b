/* Each of Valgrind's tools has one known thing to find here. */
#include <stdlib.h>

enum { SIDE = 512 };
static volatile int grid[SIDE][SIDE];

static void by_rows(void) {
    for (int row = 0; row < SIDE; row++)
        for (int column = 0; column < SIDE; column++) grid[row][column]++;
}

static void by_columns(void) {
    for (int column = 0; column < SIDE; column++)
        for (int row = 0; row < SIDE; row++) grid[row][column] += row * column;
}

static void leaf(void) { grid[0][0]++; }

static void busy_caller(void) {
    for (int call = 0; call < 50000; call++) leaf();
}

static void overrun(void) {
    char *block = malloc(8);
    block[8] = 1; /* the invalid write */
    free(block);
}

static void forget(void) {
    grid[0][1] = malloc(100) != NULL; /* the leak */
}

int main(void) {
    void *first = malloc(3000000), *second = malloc(5000000);
    free(first);
    free(second);
    by_rows();
    by_columns();
    busy_caller();
    leaf();
    overrun();
    forget();
    return 4;
}
