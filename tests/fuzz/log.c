/* metrics.jsonl on to a report, and with TensorBoard's events on to being cut back for a resume. */
#include "uses.h"

#include "log/logger.h"

static void exercise(void)
{
    char *json;
    take_findings(moiety_report(&json, NAMES("."), 1, "report.html", NULL, NULL, &problem), &json);
    logger j;
    text_list notes = {0};
    passes(logger_open(&j, (logger_request){".", 2, .tensorboard = true}, &notes, &problem));
    logger_close(&j);
    text_list_clear(&notes);
}

const fuzz_target target = {NAMES(METRICS_NAME, "events.out.tfevents.1.moiety"),
                            .exercise = exercise};
