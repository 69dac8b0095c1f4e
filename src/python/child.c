/* Starts Python on the program that is embedded in the library, and exchanges frames with it.
 *
 * Python runs the program as a zip archive. So its module path starts with that archive and not
 * with the working directory, and no file beside the user's data can be imported. */
#include "python/child.h"

#include "python_program.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define PYTHON_VARIABLE "MOIETY_PYTHON"
#define HASH_SEED "PYTHONHASHSEED="

/* The child's descriptors. */
enum { PROGRAM = 3, DATA = 4, FIRST_UNUSED = 5 };

typedef struct __attribute__((packed)) {
    char kind;
    uint32_t size;
} frame_header;

/* Returns the child's wait status. */
static int reap(python_child *c)
{
    int outcome = 0;
    close(c->socket);
    while (waitpid(c->pid, &outcome, 0) < 0 && errno == EINTR) continue;
    buffer_free(&c->payload);
    *c = (python_child){0};
    return outcome;
}

void child_stop(python_child *c)
{
    if (!c->pid) return;
    kill(c->pid, SIGKILL);
    reap(c);
}

static moiety_status report_end(python_child *c, moiety_error *err)
{
    const int outcome = reap(c);
    if (WIFSIGNALED(outcome) && WTERMSIG(outcome) == SIGPROF)
        return REFUSE(err, "the chat template ran past its time limit; check that it is the "
                           "model's true template, or name another");
    return FAIL(err, MOIETY_IO_FAILED,
                "Python ended unexpectedly, with %s %d; check that there is enough memory, or "
                "set " PYTHON_VARIABLE " to a working Python 3.10 or later",
                WIFSIGNALED(outcome) ? "signal" : "status",
                WIFSIGNALED(outcome) ? WTERMSIG(outcome) : WEXITSTATUS(outcome));
}

moiety_status child_refuse_frame(python_child *c, moiety_error *err)
{
    child_stop(c);
    return FAIL(err, MOIETY_IO_FAILED,
                "Python sent an unexpected answer; check that nothing prints when it starts, or "
                "set " PYTHON_VARIABLE " to another Python");
}

static bool send_all(int socket, const void *bytes, size_t size)
{
    for (size_t done = 0; done < size;) {
        const ssize_t count = send(socket, (const char *)bytes + done, size - done, MSG_NOSIGNAL);
        if (count < 0 && errno != EINTR) return false;
        if (count > 0) done += (size_t)count;
    }
    return true;
}

static bool receive_all(int socket, void *bytes, size_t size)
{
    for (size_t done = 0; done < size;) {
        const ssize_t count = recv(socket, (char *)bytes + done, size - done, 0);
        if (count == 0 || (count < 0 && errno != EINTR)) return false;
        if (count > 0) done += (size_t)count;
    }
    return true;
}

/* The frame is sent in one piece, so that the child wakes only once. */
moiety_status child_send(python_child *c, char kind, text_span payload, moiety_error *err)
{
    const frame_header header = {kind, (uint32_t)payload.size};
    c->payload.size = 0;
    buffer_add(&c->payload, &header, sizeof header);
    buffer_add(&c->payload, payload.bytes, payload.size);
    if (c->payload.failed) return FAIL_MEMORY(err);
    return send_all(c->socket, c->payload.bytes, c->payload.size) ? MOIETY_OK : report_end(c, err);
}

moiety_status child_receive(python_child *c, moiety_error *err)
{
    frame_header header;
    if (!receive_all(c->socket, &header, sizeof header)) return report_end(c, err);
    /* Text that something else has printed gives a larger size. */
    if (header.size >= 0x20000000) return child_refuse_frame(c, err);
    c->kind = header.kind;
    c->payload.size = 0;
    if (!buffer_reserve(&c->payload, (size_t)header.size + 1)) {
        child_stop(c);
        return FAIL_MEMORY(err);
    }
    if (!receive_all(c->socket, c->payload.bytes, header.size)) return report_end(c, err);
    c->payload.size = header.size;
    c->payload.bytes[header.size] = '\0';
    return c->kind == 'E' ? REFUSE(err, "%s", c->payload.bytes) : MOIETY_OK;
}

/* Returns this process's environment with a fixed hash seed. Free only the array. */
static char **child_environment(void)
{
    size_t count = 0;
    while (environ[count]) count++;
    char **variables = calloc(count + 2, sizeof *variables), **next = variables;
    if (!variables) return NULL;
    *next++ = (char *)HASH_SEED "0";
    for (size_t i = 0; i < count; i++) {
        if (strncmp(environ[i], HASH_SEED, strlen(HASH_SEED)) != 0) *next++ = environ[i];
    }
    return variables;
}

/* Returns 0 or an errno value. The child gets a process group of its own, so that Ctrl-C reaches
 * only the parent. It ends when its socket is closed. */
static int spawn(pid_t *pid, const char *python, int socket, int program, int data)
{
    const int sources[FIRST_UNUSED] = {socket, socket, -1, program, data};
    int copies[FIRST_UNUSED], failure = 0;
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    for (int i = 0; i < FIRST_UNUSED; i++) {
        copies[i] = sources[i] < 0 ? -1 : fcntl(sources[i], F_DUPFD_CLOEXEC, FIRST_UNUSED);
        if (failure) continue;
        if (sources[i] < 0)
            failure = posix_spawn_file_actions_addopen(&actions, i, "/dev/null", O_RDWR, 0);
        else
            failure =
                copies[i] < 0 ? errno : posix_spawn_file_actions_adddup2(&actions, copies[i], i);
    }
    sigset_t none, time_limit;
    sigemptyset(&none);
    sigemptyset(&time_limit);
    sigaddset(&time_limit, SIGPROF);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setsigdefault(&attributes, &time_limit);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK |
                                              POSIX_SPAWN_SETSIGDEF);
    char *const arguments[] = {(char *)python, (char *)"/proc/self/fd/3", NULL};
    char **variables = child_environment();
    if (!failure)
        failure = variables ? posix_spawnp(pid, python, &actions, &attributes, arguments, variables)
                            : ENOMEM;
    free(variables);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    for (int i = 0; i < FIRST_UNUSED; i++) {
        if (copies[i] >= 0) close(copies[i]);
    }
    return failure;
}

static moiety_status launch(python_child *c, const char *python, child_job job, moiety_error *err)
{
    int ends[2], failure = 0;
    const int program = memfd_create("moiety-python", MFD_CLOEXEC);
    if (program < 0 ||
        write(program, program_zip, sizeof program_zip - 1) != (ssize_t)sizeof program_zip - 1 ||
        socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) {
        failure = errno ? errno : EIO;
    } else {
        failure = spawn(&c->pid, python, ends[1], program, job.descriptor);
        c->socket = ends[0];
        close(ends[1]);
        if (failure) close(ends[0]);
    }
    if (program >= 0) close(program);
    if (!failure) return MOIETY_OK;
    *c = (python_child){0};
    if (failure == ENOMEM) return FAIL_MEMORY(err);
    return REFUSE(err,
                  "%s needs Python, but %s cannot be started: %s; install python3, or "
                  "set " PYTHON_VARIABLE " to its path",
                  job.purpose, python, strerror(failure));
}

/* Sets `*is_unfit` if another Python could do better. */
static moiety_status start_with(python_child *c, const char *python, child_job job, bool *is_unfit,
                                moiety_error *err)
{
    moiety_status status = launch(c, python, job, err);
    if (!status) status = child_send(c, 'J', (text_span){job.json, strlen(job.json)}, err);
    if (!status) status = child_receive(c, err);
    *is_unfit = c->kind == 'M' || (!c->pid && status != MOIETY_NO_MEMORY);
    if (status || c->kind == 'K') return status;
    if (c->kind != 'M') return child_refuse_frame(c, err);
    status = REFUSE(err,
                    "%s needs the Python module %s; install it with `%s -m pip install %s`, or "
                    "set " PYTHON_VARIABLE " to a Python that has it",
                    job.purpose, c->payload.bytes, python, c->payload.bytes);
    child_stop(c);
    return status;
}

/* `make` and the Debian package install jinja2 for the system's Python, which need not be the first
 * on the PATH. */
moiety_status child_start(python_child *c, child_job job, moiety_error *err)
{
    *c = (python_child){0};
    const char *named = getenv(PYTHON_VARIABLE);
    bool is_unfit;
    if (named && *named) return start_with(c, named, job, &is_unfit, err);
    const moiety_status status = start_with(c, "python3", job, &is_unfit, err);
    if (!is_unfit) return status;
    moiety_error second;
    const moiety_status second_status = start_with(c, "/usr/bin/python3", job, &is_unfit, &second);
    if (is_unfit) return status;
    return second_status ? FAIL(err, second_status, "%s", second.message) : MOIETY_OK;
}
