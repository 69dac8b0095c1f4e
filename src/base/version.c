/* The version, which the build passes in. */
#include "moiety/moiety.h"

const char *moiety_version(void)
{
    return MOIETY_VERSION;
}
