/* Fuzzes a checkpoint's trainer.json and the run's log, and then inspects, converts or resumes. */
#include "workloads.h"

#include "base/checksum.h"
#include "checkpoint/file_checksum.h"
#include "checkpoint/record.h"

#define CHECKPOINT "out/step-000002"
#define BLANK_SUM "0000000000000000"

static uint64_t input_sum; /* the checksum of the input's last file */

static void fix_up(const char *name, byte_buffer *file)
{
    (void)name;
    input_sum = file_checksum_of(file->bytes, file->size);
    char *digits = memmem(file->bytes, file->size, BLANK_SUM, strlen(BLANK_SUM));
    if (digits) memcpy(digits, checksum_text(input_sum).text, strlen(BLANK_SUM));
}

/* Each workload takes much longer than parsing, so the input's checksum picks only one of them. All
 * damaged files take the same code path, so most of them get no workload. */
static void exercise(void)
{
    enum { INSPECT, CONVERT, RESUME, WORKLOADS, DAMAGED_ONE_IN = 16 };
    checkpoint_record record;
    const moiety_status status = record_read(&record, CHECKPOINT, &last_error);
    EXPECT(!status || *last_error.message);
    *last_error.message = '\0';
    record_free(&record);
    char *json;
    const uint64_t workload = input_sum % (status ? WORKLOADS * DAMAGED_ONE_IN : WORKLOADS);
    if (workload == INSPECT)
        check_json_result(moiety_inspect(&json, CHECKPOINT, NULL, NULL, &last_error), &json);
    if (workload == CONVERT)
        check_json_result(moiety_convert(&json, CHECKPOINT, "copy", &(moiety_conversion){0}, NULL,
                                         NULL, &last_error),
                          &json);
    if (workload == RESUME) exercise_run("run.yaml", NAMES("data.valid="), 1);
}

const fuzz_target target = {NAMES(CHECKPOINT "/trainer.json", "out/metrics.jsonl"),
                            "tests/formats/1", fix_up, exercise};
