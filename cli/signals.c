/* Noting signals. The handler may run on any thread. */
#include "signals.h"

#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

/* `timeout` and other wrappers pass one Ctrl-C on twice, faster than any finger. */
enum { ECHO_MILLISECONDS = 20 };

static const struct {
    int number;
    const char *name;
} watched[] = {{SIGUSR1, "SIGUSR1"}, {SIGINT, "Ctrl-C"},   {SIGTERM, "SIGTERM"},
               {SIGHUP, "SIGHUP"},   {SIGUSR2, "SIGUSR2"}, {SIGXCPU, "SIGXCPU"}};
enum { WATCHED = sizeof watched / sizeof *watched };

static moiety_trainer *_Atomic running;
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

static void say(const char *text)
{
    (void)!write(STDERR_FILENO, text, strlen(text));
}

static void note(int number)
{
    const int callers = errno;
    if (number == SIGINT) end_if_repeated();
    int none = 0;
    const bool is_first = atomic_compare_exchange_strong(&received, &none, number);
    moiety_trainer *trainer = running;
    if (trainer && number != SIGUSR1) moiety_trainer_interrupt(trainer);
    if (is_first && acknowledges) {
        say(number == SIGUSR1 ? "\nmoiety: finishing this step, saving it and ending\n"
                              : "\nmoiety: saving the last finished step and ending\n");
        if (number == SIGINT) say("moiety: Ctrl-C again ends at once, without saving\n");
    }
    errno = callers;
}

void signals_watch(void)
{
    const struct sigaction action = {.sa_handler = note, .sa_flags = SA_RESTART};
    struct sigaction on_hangup;
    sigaction(SIGHUP, NULL, &on_hangup);
    for (int i = 0; i < WATCHED; i++) {
        /* Under nohup, the run is meant to outlive its terminal. */
        if (watched[i].number != SIGHUP || on_hangup.sa_handler != SIG_IGN)
            sigaction(watched[i].number, &action, NULL);
    }
    /* Ctrl-C also ends the `tee` that reads stderr, and the next message must not end the save. */
    signal(SIGPIPE, SIG_IGN);
}

void signals_acknowledge(void)
{
    acknowledges = true;
}

void signals_interrupt(moiety_trainer *trainer)
{
    running = trainer;
    if (trainer && received && received != SIGUSR1) moiety_trainer_interrupt(trainer);
}

const char *signal_received(void)
{
    for (int i = 0; i < WATCHED; i++) {
        if (watched[i].number == received) return watched[i].name;
    }
    return NULL;
}
