/* The token cache: a folder with an ids_file for each part of each data file.
 *
 * An ids_file is named by a checksum of the part's content and of everything else that decides its
 * ids. It is written atomically, and is made again if it does not match its own checksum.
 *
 * Finding and verifying it that way reads everything. So a *stamp*, named by the data file's
 * input_version, records the checksum of the content and the input_version of the verified
 * ids_file. While neither file changes, a start reads only stamps and footers. The stamp of part 0
 * also says how many parts the file was divided into. So does a stamp that is named by the file's
 * size alone, so that a copied or touched file is divided as before, and its parts are found. */
#pragma once

#include "data/source_file.h"

enum { MIN_PART_BYTES = 256 << 10 };

/* Returns the number of parts that the file has in the cache, or 0 if that is not recorded. */
int cache_part_count(const data_loader *loader, const source_file *s);

/* Returns whether cache_open would have nothing to read. */
bool cache_is_current(const data_loader *loader, const source_file *s, int index, int count);

/* Opens a part's ids_file, and first makes it if need be. Without a cache folder, the file is
 * temporary. Close `out->file` even after a failure. */
moiety_status cache_open(ids_file *out, data_loader *loader, const source_file *s, int index,
                         int count, moiety_error *err);

/* Removes the unfinished files of jobs that were killed. */
void cache_sweep(const char *folder);
