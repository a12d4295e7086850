// A mixture-of-experts layer over three processes on this host. Build it against an installed library:
//
//   cc examples/c/*.c $(pkg-config --cflags --libs epmesh) -lm && ./a.out
//
// This file starts the ranks, and rank.c is what each of them does.
#define _GNU_SOURCE
#include <ftw.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "rank.h"

static int remove_entry(const char *path, const struct stat *stat, int type, struct FTW *walk) {
  (void)stat, (void)type, (void)walk;
  return remove(path);
}

int main(int argc, char **argv) {
  if (argc == 3) return serve(atoi(argv[1]), argv[2]);

  char directory[] = P_tmpdir "/epmesh-example-XXXXXX";
  if (mkdtemp(directory) == NULL) {
    perror("mkdtemp");
    return 1;
  }
  // The library does not work in a plain fork, so each rank runs this program anew.
  for (int rank = 0; rank < RANKS; rank++) {
    char number[16];
    snprintf(number, sizeof number, "%d", rank);
    char *arguments[] = {argv[0], number, directory, NULL};
    if (posix_spawn(NULL, "/proc/self/exe", NULL, NULL, arguments, environ) != 0) break;
  }
  int right = 0;
  for (int status; wait(&status) > 0;) right += status == 0;
  nftw(directory, remove_entry, 4, FTW_DEPTH | FTW_PHYS);

  printf("%d of %d ranks got the right result\n", right, RANKS);
  return right != RANKS;
}
