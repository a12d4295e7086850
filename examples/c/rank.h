#ifndef RANK_H
#define RANK_H

enum { RANKS = 3 };

// Runs one rank, which meets the others in a directory. It returns 0 if all its results were right.
int serve(int rank, const char *directory);

#endif
