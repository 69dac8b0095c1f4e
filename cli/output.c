/* Prints error messages and JSON results, and maps a library status to an exit status. */
#include "command.h"

#include <stdio.h>
#include <stdlib.h>

int exit_status_of(moiety_status failure)
{
    return failure == MOIETY_BAD_INPUT || failure == MOIETY_DAMAGED ? EXIT_BAD_INPUT : EXIT_FAILED;
}

int report_failure(moiety_status status, const moiety_error *err)
{
    fprintf(stderr, "moiety: error: %s\n", err->message);
    return exit_status_of(status);
}

int report_no_memory(void)
{
    return report_failure(MOIETY_NO_MEMORY, &(moiety_error){"out of memory"});
}

int print_json(json_object *value)
{
    char *line = json_line(value);
    json_object_put(value);
    if (!line) return report_no_memory();
    puts(line);
    free(line);
    return EXIT_OK;
}
