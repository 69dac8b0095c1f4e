/* A checkpoint's trainer.json, and the run's log: on to the tools, and to resuming. */
#include "uses.h"

#include "base/checksum.h"
#include "checkpoint/file_sum.h"
#include "checkpoint/record.h"

#define CHECKPOINT "out/step-000002"
#define BLANK_SUM "0000000000000000"

static uint64_t input_sum; /* of its last file */

static void complete(const char *name, byte_buffer *file)
{
    (void)name;
    input_sum = file_sum_of(file->bytes, file->size);
    char *digits = memmem(file->bytes, file->size, BLANK_SUM, strlen(BLANK_SUM));
    if (digits) memcpy(digits, checksum_text(input_sum).text, strlen(BLANK_SUM));
}

/* Each use takes many times as long as the reading, so an input's checksum picks one. All damage
 * leads the same way, so most damaged records get none. */
static void exercise(void)
{
    enum { INSPECT, CONVERT, RESUME, USES, RARELY = 16 };
    checkpoint_record record;
    const moiety_status status = record_read(&record, CHECKPOINT, &problem);
    EXPECT(!status || *problem.message);
    *problem.message = '\0';
    record_free(&record);
    char *json;
    const uint64_t use = input_sum % (status ? USES * RARELY : USES);
    if (use == INSPECT)
        take_findings(moiety_inspect(&json, CHECKPOINT, NULL, NULL, &problem), &json);
    if (use == CONVERT)
        take_findings(moiety_convert(&json, CHECKPOINT, "copy", &(moiety_conversion){0}, NULL, NULL,
                                     &problem),
                      &json);
    if (use == RESUME) use_run("run.yaml", NAMES("data.valid="), 1);
}

const fuzz_target target = {NAMES(CHECKPOINT "/trainer.json", "out/metrics.jsonl"),
                            "tests/formats/1", complete, exercise};
