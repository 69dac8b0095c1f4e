/* Lets the experts' rows come and go while other experts work. */
#pragma once

/* The experts work in turns, a run of them in each, as range_part deals them. */
typedef struct pacer pacer;
struct pacer {
    int turns;
    void (*needs)(pacer *self, int turn);    /* before that turn's inputs are read */
    void (*has_done)(pacer *self, int turn); /* once its results are written */
};
