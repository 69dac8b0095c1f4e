/* The emulated NCCL calls MPI while moiety's progress thread may be in it too. So the emulated
 * command intercepts MPI_Init_thread, and asks Open MPI for MPI_THREAD_MULTIPLE. */
#include <dlfcn.h>

enum { THREAD_MULTIPLE = 3 };

typedef int initializer(int *argc, char ***argv, int required, int *provided);

__attribute__((visibility("default"))) initializer MPI_Init_thread;

int MPI_Init_thread(int *argc, char ***argv, int required, int *provided)
{
    (void)required;
    initializer *init;
    *(void **)&init = dlsym(RTLD_DEFAULT, "PMPI_Init_thread");
    return init(argc, argv, THREAD_MULTIPLE, provided);
}
