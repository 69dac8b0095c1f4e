/* Runs the command under AddressSanitizer, with one of moiety's own allocations failing. The linker
 * wraps the calls (see CMakeLists.txt), so allocations inside libraries never fail.
 *
 * usage: starve RANKS STARVED_RANK ARGUMENTS...
 *
 * For each number on stdin it runs the command in a fork, in which the allocation of that number
 * fails (0: none; with a minus, it also prints where). The output goes to the files `stdout` and
 * `stderr`. It answers with the starved rank's exit status, the other's, and how many allocations
 * it asked for. A leak of memory, mapped pages or a file descriptor gives the status LEAKED. Two
 * ranks talk over sockets. */
#include "command.h"

#include "comm/comm.h"

#include <errno.h>
#include <fcntl.h>
#include <sanitizer/lsan_interface.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum { LEAKED = 98, SECONDS_TO_A_HANG = 20, DESCRIPTORS = 64 };

size_t bytes_in_use(void) __asm__("__sanitizer_get_current_allocated_bytes");

static _Atomic long *asked; /* shared with the parent; NULL while nothing is counted */
static long failing;
static _Atomic long mappings;

static bool fails(void)
{
    if (!asked || ++*asked != labs(failing)) return false;
    if (failing < 0) __sanitizer_print_stack_trace();
    errno = ENOMEM;
    return true;
}

/* Declares real_NAME, and starts the definition of the function that moiety calls instead. */
#define WRAP(type, name, ...)                                                                      \
    type real_##name(__VA_ARGS__) __asm__("__real_" #name);                                        \
    type wrapped_##name(__VA_ARGS__) __asm__("__wrap_" #name);                                     \
    type wrapped_##name(__VA_ARGS__)

WRAP(void *, malloc, size_t size)
{
    return fails() ? NULL : real_malloc(size);
}

WRAP(void *, calloc, size_t count, size_t size)
{
    return fails() ? NULL : real_calloc(count, size);
}

WRAP(void *, realloc, void *old, size_t size)
{
    return fails() ? NULL : real_realloc(old, size);
}

WRAP(char *, strdup, const char *text)
{
    return fails() ? NULL : real_strdup(text);
}

WRAP(char *, strndup, const char *text, size_t most)
{
    return fails() ? NULL : real_strndup(text, most);
}

WRAP(int, vasprintf, char **text, const char *format, va_list arguments)
{
    return fails() ? -1 : real_vasprintf(text, format, arguments);
}

WRAP(void *, mmap64, void *at, size_t size, int use, int flags, int file, off_t from)
{
    if (fails()) return MAP_FAILED;
    mappings++;
    return real_mmap64(at, size, use, flags, file, from);
}

WRAP(int, munmap, void *at, size_t size)
{
    mappings--;
    return real_munmap(at, size);
}

/* Syncing would only slow the test down. */
WRAP(int, fsync, int descriptor)
{
    (void)descriptor;
    return 0;
}

/* Every message of a small model fits into its socket, so no send waits. */
typedef struct {
    transport base;
    int to[2], from[2]; /* by the peer's rank */
} sockets;

static bool exchange(transport *t, const message *all, size_t count, double timeout,
                     moiety_error *why)
{
    (void)timeout;
    const sockets *s = (sockets *)t;
    bool well = true;
    for (const message *m = all; m < all + count; m++)
        well = well && (m->incoming || send(s->to[m->rank], m->data, m->bytes, MSG_NOSIGNAL) > 0);
    for (const message *m = all; m < all + count; m++)
        well = well && (!m->incoming ||
                        recv(s->from[m->rank], m->data, m->bytes, MSG_TRUNC) == (ssize_t)m->bytes);
    if (!well) *why = (moiety_error){"the other rank has left, or is out of step"};
    return well;
}

static bool sum(transport *t, int64_t *own, size_t count, double timeout, moiety_error *why)
{
    static uint64_t theirs[1 << 14];
    const size_t bytes = count * sizeof *own;
    const message both[] = {{!t->rank, false, own, bytes}, {!t->rank, true, theirs, bytes}};
    if (!exchange(t, both, 2, timeout, why)) return false;
    for (size_t i = 0; i < count; i++) own[i] = (int64_t)((uint64_t)own[i] + theirs[i]);
    return true;
}

static void end_job(transport *t, int exit_status)
{
    (void)t;
    _exit(exit_status);
}

static void leave(transport *t)
{
    (void)t;
}

static int open_descriptors(void)
{
    int count = 0;
    for (int descriptor = 0; descriptor < DESCRIPTORS; descriptor++)
        count += fcntl(descriptor, F_GETFD) >= 0;
    return count;
}

typedef struct {
    int ranks, starved, argc;
    char **argv;
    _Atomic long *counter;
} job;

static int be_rank(const job *j, int rank, int peer)
{
    static char room[BUFSIZ];
    alarm(SECONDS_TO_A_HANG);
    dup2(open("stdout", O_WRONLY | O_APPEND), STDOUT_FILENO);
    dup2(open("stderr", O_WRONLY | O_APPEND), STDERR_FILENO);
    setvbuf(stdout, room, _IOFBF, sizeof room);
    int own[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, own) != 0) abort();
    sockets way = {{rank, 2, exchange, sum, end_job, leave}, {peer, peer}, {peer, peer}};
    way.to[rank] = own[0];
    way.from[rank] = own[1];

    const size_t bytes = bytes_in_use();
    const int descriptors = open_descriptors();
    mappings = 0;
    moiety_comm *world = NULL;
    if (j->ranks > 1 && comm_new(&world, &way.base, NULL)) abort();
    if (rank == j->starved) asked = j->counter;
    const int status = run_command_line(j->argc, j->argv, world);
    asked = NULL;
    const bool leaked = mappings || open_descriptors() != descriptors ||
                        (bytes_in_use() != bytes && __lsan_do_recoverable_leak_check());
    return leaked ? LEAKED : status;
}

static void run_job(const job *j)
{
    int pair[2], statuses[2] = {0};
    pid_t ranks[2];
    close(creat("stdout", 0666));
    close(creat("stderr", 0666));
    if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair) != 0) abort();
    *j->counter = 0;
    for (int rank = 0; rank < j->ranks; rank++) {
        if ((ranks[rank] = fork()) > 0) continue;
        close(pair[!rank]);
        _exit(be_rank(j, rank, pair[rank]));
    }
    close(pair[0]);
    close(pair[1]);
    for (int rank = 0; rank < j->ranks; rank++) {
        int how = 0;
        waitpid(ranks[rank], &how, 0);
        statuses[rank] = WIFEXITED(how) ? WEXITSTATUS(how) : -WTERMSIG(how);
    }
    dprintf(STDOUT_FILENO, "%d %d %ld\n", statuses[j->starved], statuses[j->ranks - 1 - j->starved],
            *j->counter);
}

int main(int argc, char **argv)
{
    if (argc < 4) return EXIT_BAD_INPUT;
    const job j = {
        argv[1][0] == '2' ? 2 : 1, argv[2][0] == '1', argc - 2, argv + 2,
        mmap(NULL, sizeof(long), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0)};
    for (char line[32]; fgets(line, sizeof line, stdin);) {
        failing = strtol(line, NULL, 10);
        run_job(&j);
    }
    return EXIT_DONE;
}
