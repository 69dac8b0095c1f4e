/* The report's page: the files of page/, with the runs' data between them. */
#pragma once

#include "formats/json.h"

/* Refuses a path where something other than an earlier page would be lost. */
moiety_status page_check_path(const char *path, moiety_error *err);

/* The file appears whole, or not at all. */
moiety_status page_write(const json_object *runs, const char *path, moiety_error *err);
