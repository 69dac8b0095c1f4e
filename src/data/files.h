/* Loading data files into a corpus, through the token cache. */
#pragma once

#include "data/source_file.h"

/* Opens the files, and checks their ids against the vocabulary. Of plain text and token files,
 * `split` holds out the end. Close `c` even after a failure. */
moiety_status corpus_load(corpus *c, data_loader *loader, const text_list *paths,
                          record_split split, moiety_error *err);
void corpus_close(corpus *c);

/* These refuse a setting that the loaded files, taken together, contradict. */
moiety_status loader_check_columns(const data_loader *loader, moiety_error *err);
moiety_status loader_check_type(const data_loader *loader, moiety_error *err);

void loader_close(data_loader *loader);
