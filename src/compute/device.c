/* Owning memory on any device. */
#include "compute/device.h"

#include "base/text.h"

moiety_status device_block_allocate(device_block *block, device *dev, size_t bytes,
                                    moiety_error *err)
{
    *block = (device_block){dev, dev->memory->allocate(dev, bytes), bytes};
    if (block->memory) return MOIETY_OK;
    return FAIL(err, MOIETY_NO_MEMORY,
                "out of memory: could not allocate %s; free some, or use a smaller model or batch",
                text_bytes((double)bytes).text);
}

void device_block_free(device_block *block)
{
    if (block->memory) block->dev->memory->release(block->dev, block->memory, block->bytes);
    *block = (device_block){0};
}
