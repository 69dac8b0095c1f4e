/* A transport over a shared folder. A message is a file named SENDER-RECEIVER-SEQUENCE_NUMBER. The
 * sender renames it into place when it is complete, and the receiver removes it. */
#include "comm/file_transport.h"

#include "base/file.h"
#include "base/machine.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

typedef struct {
    int64_t sent, received;
} peer_counts;

typedef struct {
    transport base;
    file_path folder;
    peer_counts peers[];
} file_transport;

static file_path message_path(const file_transport *t, int from, int to, int64_t number)
{
    char name[64];
    snprintf(name, sizeof name, "%d-%d-%lld", from, to, (long long)number);
    return path_join(t->folder.text, name);
}

/* Polls until `path` exists, or is gone if `exists` is false. Opening the folder makes a network
 * file system refresh its cache. */
static bool await_path(const file_transport *t, const char *path, bool exists, double timeout,
                       moiety_error *why)
{
    enum { PAUSE_NS = 100000 };
    for (const double deadline = machine_seconds() + timeout; path_exists(path) != exists;) {
        const int folder = open(t->folder.text, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
        if (folder >= 0) close(folder);
        if (folder < 0 || machine_seconds() > deadline) {
            error_set(why, "another rank has ended, or does not answer");
            return false;
        }
        nanosleep(&(struct timespec){0, PAUSE_NS}, NULL);
    }
    return true;
}

static bool send_file(file_transport *t, const message *m, moiety_error *why)
{
    const file_path unfinished = message_path(t, t->base.rank, m->rank, -1);
    const file_path path = message_path(t, t->base.rank, m->rank, t->peers[m->rank].sent++);
    output_file file;
    moiety_status status = output_create(&file, unfinished.text, why);
    if (!status) status = output_write(&file, m->data, m->bytes, why);
    output_abandon(&file); /* No sync is needed: the receiver detects a short file. */
    return !status && !path_move(unfinished.text, path.text, why);
}

static bool receive_file(file_transport *t, const message *m, double timeout, moiety_error *why)
{
    const file_path path = message_path(t, m->rank, t->base.rank, t->peers[m->rank].received++);
    if (!await_path(t, path.text, true, timeout, why)) return false;
    input_file file;
    moiety_status status = input_open(&file, path.text, why);
    if (!status) status = input_read(&file, 0, m->data, m->bytes, why);
    input_close(&file);
    if (!status && unlink(path.text) != 0) status = FAIL_IO(why, "remove", path.text);
    return !status;
}

/* A sender waits until its last message to each peer is received, so that the folder stays
 * small. */
static bool exchange(transport *self, const message *messages, size_t count, double timeout,
                     moiety_error *why)
{
    file_transport *t = (file_transport *)self;
    const message *end = messages + count;
    bool ok = true;
    for (const message *m = messages; ok && m < end; m++) ok = m->incoming || send_file(t, m, why);
    for (const message *m = messages; ok && m < end; m++)
        ok = !m->incoming || receive_file(t, m, timeout, why);
    for (const message *m = messages; ok && m < end; m++) {
        const file_path last = message_path(t, self->rank, m->rank, t->peers[m->rank].sent - 1);
        ok = m->incoming || await_path(t, last.text, false, timeout, why);
    }
    return ok;
}

/* All-reduce: rank 0 sums, and sends the result back. */
static bool sum(transport *t, int64_t *words, size_t count, double timeout, moiety_error *why)
{
    const size_t bytes = count * sizeof *words;
    if (t->rank > 0) {
        const message both[] = {{0, false, words, bytes}, {0, true, words, bytes}};
        return exchange(t, both, 2, timeout, why);
    }
    uint64_t *theirs = malloc(bytes + 1);
    bool ok = theirs != NULL;
    if (!ok) error_set(why, "out of memory");
    for (int rank = 1; ok && rank < t->size; rank++) {
        ok = exchange(t, &(message){rank, true, theirs, bytes}, 1, timeout, why);
        for (size_t i = 0; ok && i < count; i++)
            words[i] = (int64_t)((uint64_t)words[i] + theirs[i]);
    }
    free(theirs);
    for (int rank = 1; ok && rank < t->size; rank++)
        ok = exchange(t, &(message){rank, false, words, bytes}, 1, timeout, why);
    return ok;
}

/* This transport has no launcher that could end the other processes. */
static void abort_nothing(transport *t, int exit_status)
{
    (void)t, (void)exit_status;
}

static void close_transport(transport *t)
{
    free(t);
}

transport *file_transport_open(const char *folder, int rank, int size)
{
    file_transport *t = calloc(1, sizeof *t + (size_t)size * sizeof *t->peers);
    if (!t) return NULL;
    t->base = (transport){.rank = rank,
                          .size = size,
                          .exchange = exchange,
                          .sum = sum,
                          .abort = abort_nothing,
                          .close = close_transport};
    t->folder = path_trimmed(folder);
    return &t->base;
}
