/* Handles the signals that stop a run. The handler may run on any thread. */
#include "signals.h"

#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

/* `timeout` and other wrappers deliver one Ctrl-C twice. A second SIGINT within this time counts as
 * such a duplicate, because no person presses keys that quickly. */
enum { DUPLICATE_SIGINT_MS = 20 };

static const struct {
    int number;
    const char *name;
} handled_signals[] = {{SIGUSR1, "SIGUSR1"}, {SIGINT, "Ctrl-C"},   {SIGTERM, "SIGTERM"},
                       {SIGHUP, "SIGHUP"},   {SIGUSR2, "SIGUSR2"}, {SIGXCPU, "SIGXCPU"}};
enum { SIGNAL_COUNT = sizeof handled_signals / sizeof *handled_signals };

static moiety_trainer *_Atomic active_trainer;
static atomic_int first_signal;
static atomic_long first_sigint_ms;
static atomic_bool prints_message;

static void terminate_on_second_sigint(void)
{
    struct timespec clock;
    clock_gettime(CLOCK_MONOTONIC, &clock);
    const long now = 1 + clock.tv_sec * 1000 + clock.tv_nsec / 1000000;
    long first = 0;
    if (atomic_compare_exchange_strong(&first_sigint_ms, &first, now) ||
        now - first < DUPLICATE_SIGINT_MS)
        return;
    signal(SIGINT, SIG_DFL);
    raise(SIGINT);
}

static void write_stderr(const char *text)
{
    (void)!write(STDERR_FILENO, text, strlen(text));
}

static void handle_signal(int number)
{
    const int saved_errno = errno;
    if (number == SIGINT) terminate_on_second_sigint();
    int none = 0;
    const bool is_first = atomic_compare_exchange_strong(&first_signal, &none, number);
    moiety_trainer *trainer = active_trainer;
    if (trainer && number != SIGUSR1) moiety_trainer_interrupt(trainer);
    if (is_first && prints_message) {
        write_stderr(number == SIGUSR1 ? "\nmoiety: finishing this step, saving it and exiting\n"
                                       : "\nmoiety: saving the last finished step and exiting\n");
        if (number == SIGINT)
            write_stderr("moiety: press Ctrl-C again to exit immediately, without saving\n");
    }
    errno = saved_errno;
}

void signals_install_handlers(void)
{
    const struct sigaction action = {.sa_handler = handle_signal, .sa_flags = SA_RESTART};
    struct sigaction on_hangup;
    sigaction(SIGHUP, NULL, &on_hangup);
    for (int i = 0; i < SIGNAL_COUNT; i++) {
        /* nohup ignores SIGHUP so that the run outlives its terminal, and it must stay ignored. */
        if (handled_signals[i].number != SIGHUP || on_hangup.sa_handler != SIG_IGN)
            sigaction(handled_signals[i].number, &action, NULL);
    }
    /* Ctrl-C also terminates a `tee` that reads stderr. The next message would then raise SIGPIPE
     * and kill the process during the save. */
    signal(SIGPIPE, SIG_IGN);
}

void signals_enable_message(void)
{
    prints_message = true;
}

void signals_set_trainer(moiety_trainer *trainer)
{
    active_trainer = trainer;
    if (trainer && first_signal && first_signal != SIGUSR1) moiety_trainer_interrupt(trainer);
}

const char *signal_received(void)
{
    for (int i = 0; i < SIGNAL_COUNT; i++) {
        if (handled_signals[i].number == first_signal) return handled_signals[i].name;
    }
    return NULL;
}
