/* Noting signals. The handler may run on any thread. */
#include "signals.h"

#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <time.h>
#include <unistd.h>

/* `timeout` and other wrappers pass one Ctrl-C on twice, faster than any finger. */
enum { ECHO_MILLISECONDS = 20 };

static atomic_int received;
static atomic_long first_interrupt; /* in milliseconds */
static atomic_bool acknowledges;

static void end_if_repeated(void)
{
    struct timespec clock;
    clock_gettime(CLOCK_MONOTONIC, &clock);
    const long now = 1 + clock.tv_sec * 1000 + clock.tv_nsec / 1000000;
    long first = 0;
    if (atomic_compare_exchange_strong(&first_interrupt, &first, now) ||
        now - first < ECHO_MILLISECONDS)
        return;
    signal(SIGINT, SIG_DFL);
    raise(SIGINT);
}

static void note(int number)
{
    static const char plain[] = "\nmoiety: saving and ending at the next step boundary\n";
    static const char hint[] = "moiety: Ctrl-C again ends at once, without saving\n";
    const int callers = errno;
    if (number == SIGINT) end_if_repeated();
    int none = 0;
    if (atomic_compare_exchange_strong(&received, &none, number) && acknowledges &&
        write(STDERR_FILENO, plain, sizeof plain - 1) > 0 && number == SIGINT)
        (void)!write(STDERR_FILENO, hint, sizeof hint - 1);
    errno = callers;
}

void signals_watch(void)
{
    const struct sigaction action = {.sa_handler = note, .sa_flags = SA_RESTART};
    sigaction(SIGUSR1, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    sigaction(SIGINT, &action, NULL);
    /* Ctrl-C also ends the `tee` that reads stderr, and the next message must not end the save. */
    signal(SIGPIPE, SIG_IGN);
}

void signals_acknowledge(void)
{
    acknowledges = true;
}

const char *signal_received(void)
{
    const int number = received;
    if (number == 0) return NULL;
    return number == SIGINT ? "Ctrl-C" : number == SIGTERM ? "SIGTERM" : "SIGUSR1";
}
