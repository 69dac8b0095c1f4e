/* Finding the libraries that are loaded only when needed. */
#include "base/module.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

file_path module_folder(void)
{
    static const char here = 0;
    file_path path = {{0}};
    Dl_info info;
    const bool in_library = dladdr(&here, &info) && info.dli_fname &&
                            strstr(info.dli_fname, "libmoiety") && strstr(info.dli_fname, ".so");
    if (!realpath(in_library ? info.dli_fname : "/proc/self/exe", path.text))
        return (file_path){"/"};
    *strrchr(path.text, '/') = '\0';
    return path;
}

file_path module_path(const char *name)
{
    const file_path folder = module_folder(), beside = path_join(folder.text, name);
    if (path_exists(beside.text)) return beside;
    return path_join(path_join(folder.text, MOIETY_LIBDIR_FROM_BINDIR).text, name);
}
