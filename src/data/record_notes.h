/* Telling the user what in their records is not trained on. */
#pragma once

#include "data/source_file.h"

/* Adds each kind of note once, for the first file that gives cause for it. */
moiety_status note_records(data_loader *loader, const char *path, const record_facts *facts,
                           moiety_error *err);
