/* One line of metrics.jsonl, read for plotting. */
#include "log/entry.h"

#include "base/integer.h"
#include "log/metrics.h"

#include <math.h>

/* Far past any run's. They keep sums of loads from overflowing. */
enum { MAX_STEPS = INT32_MAX, MAX_CHOICES = INT32_MAX };

const char *curve_name(curve c)
{
    static const char *const names[CURVE_COUNT] = {
        [CURVE_LOSS] = "loss",
        [CURVE_VALID_LOSS] = "valid_loss",
        [CURVE_EMA_VALID_LOSS] = "ema_valid_loss",
        [CURVE_ACCURACY] = "accuracy",
        [CURVE_VALID_ACCURACY] = "valid_accuracy",
        [CURVE_EMA_VALID_ACCURACY] = "ema_valid_accuracy",
        [CURVE_BALANCE_LOSS] = "balance_loss",
        [CURVE_Z_LOSS] = "z_loss",
        [CURVE_GRAD_NORM] = "grad_norm",
        [CURVE_LR] = "lr",
        [CURVE_TOKENS] = "tokens",
        [CURVE_TOKENS_PER_S] = "tokens_per_s",
        [CURVE_DROPPED] = "dropped",
        [CURVE_SKIPPED] = "skipped",
        [CURVE_CHOICES] = "choices",
        [CURVE_BUSIEST] = "busiest",
        [CURVE_DEAD] = "dead",
    };
    return names[c];
}

static bool read_count(json_scanner *s, int64_t *count)
{
    scan_spaces(s);
    if (!scan_is_at_digit(s)) return false;
    for (*count = 0; scan_is_at_digit(s) && *count <= MAX_CHOICES; s->at++)
        *count = *count * 10 + (*s->at - '0');
    return *count <= MAX_CHOICES;
}

static bool read_layer(log_entry *entry, json_scanner *s)
{
    if (!scan_mark(s, "[")) return false;
    int64_t experts = 0, total = 0, most = 0;
    do {
        int64_t count;
        if (!read_count(s, &count)) return false;
        buffer_add(&entry->loads, &count, sizeof count);
        experts++;
        total += count;
        most = max_i64(most, count);
    } while (scan_mark(s, ","));
    if (entry->layers++ && experts != entry->experts) return false;
    entry->experts = experts;
    double *choices = &entry->values[CURVE_CHOICES], *busiest = &entry->values[CURVE_BUSIEST];
    *choices = fmax(*choices, 0) + (double)total;
    if (total) *busiest = fmax(*busiest, (double)(most * experts) / (double)total);
    return total <= MAX_CHOICES && scan_word(s, "]");
}

static bool read_loads(log_entry *entry, json_scanner *s)
{
    if (!scan_mark(s, "[")) return scan_value(s);
    if (scan_mark(s, "]")) return true;
    do {
        if (!read_layer(entry, s)) return false;
    } while (scan_mark(s, ","));
    return scan_word(s, "]");
}

static bool read_member(void *user, json_scanner *s, text_span key)
{
    log_entry *entry = user;
    if (span_is(key, LOADS_FIELD)) return read_loads(entry, s);
    if (span_is(key, LAYERS_FIELD)) entry->layer_numbers = *s;
    if (span_is(key, "step")) {
        double step;
        if (!scan_number(s, &step) || !(step >= 0 && step <= MAX_STEPS)) return false;
        entry->step = (int64_t)step;
        return true;
    }
    for (curve c = 0; c < CURVE_CHOICES; c++) {
        if (key.bytes[0] == curve_name(c)[0] && span_is(key, curve_name(c)))
            return scan_number(s, &entry->values[c]);
    }
    return scan_value(s);
}

bool entry_read(log_entry *entry, json_scanner line)
{
    entry->step = -1;
    entry->layers = entry->experts = 0;
    entry->loads.size = 0;
    entry->layer_numbers = (json_scanner){line.end, line.end};
    for (curve c = 0; c < CURVE_COUNT; c++) entry->values[c] = NAN;
    return scan_line(&line, read_member, entry) && entry->step >= 0 && !entry->loads.failed;
}

void entry_number_layers(const log_entry *entry, int64_t *numbers)
{
    json_scanner s = entry->layer_numbers;
    bool given = true;
    for (int64_t i = 0; given && i < entry->layers; i++)
        given = scan_mark(&s, i ? "," : "[") && read_count(&s, &numbers[i]);
    if (given && scan_mark(&s, "]")) return;
    for (int64_t i = 0; i < entry->layers; i++) numbers[i] = i;
}
