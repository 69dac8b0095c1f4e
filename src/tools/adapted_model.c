/* Opening an adapter and its base for the tools. */
#include "tools/adapted_model.h"

#include "checkpoint/model_folder.h"

moiety_status adapted_model_open(adapted_model *m, const char *folder, const char *base,
                                 moiety_error *err)
{
    model_spec spec;
    moiety_status status = adapter_open(&m->folder, folder, err);
    if (!status) status = adapter_find_base(&m->folder, base, "--base", err);
    if (!status) status = adapter_read_config(&m->folder, &m->config, err);
    if (!status) status = config_describe(&m->config, &spec, NULL, err);
    if (!status) status = param_table_init(&m->params, &spec, err);
    if (!status) status = adapter_add_to_table(&m->folder, &m->params, err);
    if (!status) status = reader_open(&m->adapter, folder, PART_WEIGHTS, &m->params, err);
    return status ? status
                  : reader_open_initial(&m->base, NULL, m->folder.base_folder.text, 0, &m->params,
                                        err);
}

moiety_status adapted_model_check_base(adapted_model *m, moiety_error *err)
{
    if (!*m->folder.base.weights.text)
        return model_folder_verify(m->folder.base_folder.text, (verification){0}, err);
    uint64_t fingerprint;
    const moiety_status status = reader_fingerprint(&m->base, 0, 1, &fingerprint, err);
    return status ? status : adapter_check_base(&m->folder, fingerprint, err);
}

void adapted_model_close(adapted_model *m)
{
    reader_close(&m->base);
    reader_close(&m->adapter);
    param_table_free(&m->params);
    config_free(&m->config);
    adapter_close(&m->folder);
}
