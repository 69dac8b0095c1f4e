/* Writes and truncates TensorBoard event files.
 *
 * A record is its length (8 bytes), a checksum of the length, an Event as a protocol buffer, and a
 * checksum of the Event. Every Event that moiety writes begins with its time and its step. */
#include "log/events.h"

#include "base/buffer.h"
#include "base/folder.h"
#include "base/integer.h"

#include <math.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

/* A file's name has the time between these, since TensorBoard reads files in the order of names. */
#define PREFIX "events.out.tfevents."
#define SUFFIX ".moiety"

/* A protobuf field's key is its number times 8 plus its wire type, which is 0 for a varint, 1 for a
 * double, 2 for bytes and 5 for a float. */
enum { EVENT_TIME = 9, EVENT_STEP = 16, EVENT_VERSION = 26, EVENT_SUMMARY = 42 };
enum { EVENT_SESSION_LOG = 58, LOG_STATUS = 8, STATUS_START = 1 };
enum { SUMMARY_VALUE = 10, VALUE_TAG = 10, VALUE_SIMPLE_VALUE = 21 };

enum {
    HEADER_BYTES = 12,
    FOOTER_BYTES = 4,
    STEP_OFFSET = HEADER_BYTES + 10,
    MAX_VARINT_BYTES = 10
};

/* Returns the CRC-32C of the bytes, masked as the TFRecord format requires. */
static uint32_t masked_crc32c(const char *bytes, size_t size)
{
    uint32_t crc = UINT32_MAX;
    for (size_t i = 0; i < size; i++) {
        crc ^= (unsigned char)bytes[i];
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1) * 0x82f63b78U;
    }
    return (~crc >> 15 | ~crc << 17) + 0xa282ead8U;
}

/* Appends a protobuf varint, which has seven bits in each byte, the lowest first. */
static void add_varint(byte_buffer *b, uint64_t value)
{
    for (; value >= 128; value >>= 7) buffer_add(b, &(uint8_t){(uint8_t)(value | 128)}, 1);
    buffer_add(b, &(uint8_t){(uint8_t)value}, 1);
}

static void add_bytes(byte_buffer *b, unsigned key, const void *bytes, size_t size)
{
    add_varint(b, key);
    add_varint(b, size);
    buffer_add(b, bytes, size);
}

static void add_record(byte_buffer *b, int64_t step, unsigned key, const void *bytes, size_t size)
{
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    const size_t start = b->size;
    buffer_add(b, (char[HEADER_BYTES]){0}, HEADER_BYTES);
    add_varint(b, EVENT_TIME);
    buffer_add(b, &(double){(double)now.tv_sec + (double)now.tv_nsec / 1e9}, sizeof(double));
    add_varint(b, EVENT_STEP);
    add_varint(b, (uint64_t)step);
    add_bytes(b, key, bytes, size);
    if (b->failed) return;
    char *record = b->bytes + start;
    const uint64_t length = b->size - start - HEADER_BYTES;
    memcpy(record, &length, sizeof length);
    memcpy(record + sizeof length, &(uint32_t){masked_crc32c(record, sizeof length)}, FOOTER_BYTES);
    buffer_add(b, &(uint32_t){masked_crc32c(record + HEADER_BYTES, length)}, FOOTER_BYTES);
}

static moiety_status write_records(output_file *events, byte_buffer *records, moiety_error *err)
{
    const moiety_status status = records->failed
                                     ? FAIL_MEMORY(err)
                                     : output_write(events, records->bytes, records->size, err);
    buffer_free(records);
    return status;
}

moiety_status events_open(output_file *events, const char *folder, int64_t step, moiety_error *err)
{
    static const char version[] = "brain.Event:2", start[] = {LOG_STATUS, STATUS_START};
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    char name[96];
    snprintf(name, sizeof name, PREFIX "%lld.%06ld" SUFFIX, (long long)now.tv_sec,
             now.tv_nsec / 1000);
    const moiety_status status = output_create(events, path_join(folder, name).text, err);
    if (status) return status;
    byte_buffer records = {0};
    add_record(&records, 0, EVENT_VERSION, version, strlen(version));
    add_record(&records, step + 1, EVENT_SESSION_LOG, start, sizeof start);
    return write_records(events, &records, err);
}

moiety_status events_write(output_file *events, const json_object *line, moiety_error *err)
{
    byte_buffer summary = {0}, record = {0};
    const char *name;
    json_object *value;
    JSON_FOREACH (line, name, value) {
        if (json_object_is_type(value, json_type_array) || strcmp(name, "step") == 0) continue;
        const float number = !value ? NAN : json_is_true(value) ? 1 : (float)json_as_double(value);
        add_varint(&summary, SUMMARY_VALUE);
        /* A name is under 128 bytes, so its key and its length take two bytes. */
        add_varint(&summary, 2 + strlen(name) + 1 + sizeof number);
        add_bytes(&summary, VALUE_TAG, name, strlen(name));
        add_varint(&summary, VALUE_SIMPLE_VALUE);
        buffer_add(&summary, &number, sizeof number);
    }
    record.failed = summary.failed;
    add_record(&record, json_as_int(json_object_object_get(line, "step")), EVENT_SUMMARY,
               summary.bytes, summary.size);
    buffer_free(&summary);
    return write_records(events, &record, err);
}

/* Returns the size of the record that starts at `record`, or 0 if it is incomplete, corrupt or
 * later than `step`. */
static int64_t size_if_kept(const char *record, int64_t remaining, int64_t step)
{
    uint64_t length, event_step = 0;
    uint32_t checksum;
    memcpy(&length, record, sizeof length);
    memcpy(&checksum, record + sizeof length, sizeof checksum);
    if (checksum != masked_crc32c(record, sizeof length)) return 0;
    if (length > (uint64_t)max_i64(remaining - HEADER_BYTES - FOOTER_BYTES, 0)) return 0;
    for (int i = 0; i < MAX_VARINT_BYTES; i++) {
        event_step |= (uint64_t)(record[STEP_OFFSET + i] & 127) << 7 * i;
        if (!(record[STEP_OFFSET + i] & 128)) break;
    }
    return event_step > (uint64_t)step ? 0 : HEADER_BYTES + (int64_t)length + FOOTER_BYTES;
}

/* Truncates a file after `step`. A file that has only its version record is removed, but not by the
 * call that truncated it: a TensorBoard that is reading a removed file never opens the next. */
static moiety_status truncate_file(const char *path, int64_t step, moiety_error *err)
{
    input_file file;
    moiety_status status = input_open(&file, path, err);
    int64_t length = 0, records = 0;
    for (int64_t size = 1; !status && size && length < file.size; length += size) {
        char start[STEP_OFFSET + MAX_VARINT_BYTES] = {0};
        const int64_t remaining = file.size - length;
        status = input_read(&file, length, start, (size_t)min_i64(sizeof start, remaining), err);
        size = size_if_kept(start, remaining, step);
        records += size > 0;
    }
    if (!status && length < file.size && truncate(path, length) != 0)
        status = FAIL_IO(err, "truncate", path);
    if (!status && length == file.size && records <= 1 && unlink(path) != 0)
        status = FAIL_IO(err, "remove", path);
    input_close(&file);
    return status;
}

moiety_status events_truncate(const char *folder, int64_t step, moiety_error *err)
{
    text_list names = {0};
    moiety_status status = folder_list(folder, &names, err);
    for (size_t i = 0; !status && i < names.count; i++) {
        const char *name = names.items[i];
        if (strncmp(name, PREFIX, strlen(PREFIX)) == 0 && text_ends_with(name, SUFFIX))
            status = truncate_file(path_join(folder, name).text, step, err);
    }
    text_list_clear(&names);
    return status;
}
